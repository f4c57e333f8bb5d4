base_needs = [
  cc.find_library('m'),
  dependency('libpcre2-8'),
  dependency('libxxhash', version: '>=0.8'),
  dependency('libzstd'),
  dependency('openmp'),
  dependency('threads'),
]
base = declare_dependency(
  link_with: static_library(
    'base',
    'cgroup.c',
    'error.c',
    'file.c',
    'host.c',
    'lock.c',
    'mapping.c',
    'memory.c',
    'pattern.c',
    'report.c',
    'seekable.c',
    'table.c',
    'text.c',
    include_directories: top,
    dependencies: base_needs,
  ),
  include_directories: top,
  dependencies: base_needs,
)
