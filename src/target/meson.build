job_sources += files(
  'devices.c',
  'findings.c',
  'limits.c',
  'mindie.c',
  'servers.c',
  'sglang.c',
  'vllm.c',
)
