job_sources = []
subdir('calibrate')
subdir('cli')
subdir('job')
subdir('model')
subdir('plan')
subdir('policy')
subdir('source')
subdir('stream')
subdir('target')
subdir('text')
subdir('verify')

job_needs = [formats, calibration_math]
job = declare_dependency(
  link_with: static_library('job', job_sources, text_sources, dependencies: job_needs),
  dependencies: job_needs,
)
