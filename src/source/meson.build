job_sources += files(
  'codec_bytes.c',
  'codec_plain.c',
  'numbers.c',
  'reader.c',
)
