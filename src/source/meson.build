job_sources += files(
  'band.c',
  'codec_bytes.c',
  'codec_packed.c',
  'codec_plain.c',
  'codec_transposed_mxfp4.c',
  'codec_view.c',
  'numbers.c',
  'reader.c',
)
