job_sources += files(
  'bookmark.c',
  'calibrate.c',
  'extra_samples.c',
  'fingerprint.c',
  'search.c',
  'statistics.c',
  'statistics_writer.c',
  'tally.c',
  'watcher.c',
  'work_file.c',
)
