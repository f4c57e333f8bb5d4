subdir('text')

job_needs = [formats, quant, dependency('openmp'), dependency('libpcre2-8')]
job = declare_dependency(
  link_with: static_library(
    'job',
    'job/resources.c',
    'job/write_model.c',
    'plan/format.c',
    'plan/format_compressed_tensors.c',
    'plan/layout.c',
    'plan/pattern.c',
    'plan/plan.c',
    'plan/schemes.c',
    'source/layers.c',
    'source/reader.c',
    'source/roles.c',
    'stream/destination.c',
    'stream/executor.c',
    'stream/identity.c',
    'stream/output.c',
    'stream/publish.c',
    'stream/separation.c',
    'stream/window.c',
    text_sources,
    dependencies: job_needs,
  ),
  dependencies: job_needs,
)

cli_sources = files(
  'cli/arguments.c',
  'cli/command_write.c',
  'cli/console.c',
  'cli/main.c',
  'cli/values.c',
)
