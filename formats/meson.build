formats_needs = [
  base,
  quant,
  dependency('json-c', version: '>=0.15', include_type: 'system'),
  dependency('libpcre2-8'),
  dependency('libutf8proc'),
  dependency('libzstd'),
  dependency('zlib'),
]
hub_needs = [
  dependency('libcurl', version: '>=7.62', required: get_option('hub')),
  dependency('libcrypto', required: get_option('hub')),
]
hub_client = 'hub/no_client.c'
if hub_needs[0].found() and hub_needs[1].found()
  hub_client = 'hub/client.c'
  formats_needs += hub_needs
endif
formats = declare_dependency(
  link_with: static_library(
    'formats',
    'checkpoint.c',
    'config.c',
    'dialects/ascend.c',
    'dialects/compressed_tensors.c',
    'dialects/dialect.c',
    'dialects/fp4.c',
    'dialects/packed.c',
    'dialects/pairing.c',
    'dialects/quark.c',
    'dialects/scale_grid.c',
    'dialects/simple.c',
    'dialects/transposed.c',
    'download.c',
    'dtype.c',
    hub_client,
    'hub/endpoint.c',
    'hub/hub.c',
    'hub/listing.c',
    'hub/staging.c',
    'json.c',
    'manifest.c',
    'pooling.c',
    'record_file.c',
    'run_folder.c',
    'safetensors.c',
    'shards.c',
    'side_files.c',
    'text_file.c',
    'tokenizer/bpe.c',
    'tokenizer/component.c',
    'tokenizer/regex.c',
    'tokenizer/stages.c',
    'tokenizer/tiktoken.c',
    'tokenizer/tokenizer.c',
    'view.c',
    dependencies: formats_needs,
  ),
  dependencies: formats_needs,
)
