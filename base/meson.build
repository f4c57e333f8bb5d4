base_needs = [dependency('libxxhash', version: '>=0.8'), dependency('threads'), dependency('libpcre2-8')]
base = declare_dependency(
  link_with: static_library(
    'base',
    'error.c',
    'file.c',
    'host.c',
    'mapping.c',
    'memory.c',
    'pattern.c',
    'report.c',
    'table.c',
    'text.c',
    include_directories: top,
    dependencies: base_needs,
  ),
  include_directories: top,
  dependencies: base_needs,
)
