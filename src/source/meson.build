job_sources += files(
  'codec_bytes.c',
  'codec_plain.c',
  'codec_view.c',
  'numbers.c',
  'reader.c',
)
