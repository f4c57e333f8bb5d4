formats_needs = [base, dependency('json-c', version: '>=0.15', include_type: 'system')]
formats = declare_dependency(
  link_with: static_library(
    'formats',
    'checkpoint.c',
    'compressed_tensors.c',
    'config.c',
    'dialect.c',
    'download.c',
    'dtype.c',
    'json.c',
    'manifest.c',
    'safetensors.c',
    'scale_grid.c',
    'scheme.c',
    'shards.c',
    'side_files.c',
    'tensor.c',
    dependencies: formats_needs,
  ),
  dependencies: formats_needs,
)
