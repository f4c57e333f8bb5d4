job_sources += files(
  'calibrate_model.c',
  'calibration.c',
  'calibration_step.c',
  'evaluate_models.c',
  'fit_model.c',
  'inspect_model.c',
  'pooled_outputs.c',
  'resources.c',
  'serving.c',
  'verify_folder.c',
  'write_model.c',
  'write_result.c',
)
