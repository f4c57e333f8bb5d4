cli_sources = files(
  'arguments.c',
  'command_eval.c',
  'command_fit.c',
  'command_inspect.c',
  'command_write.c',
  'console.c',
  'main.c',
  'part.c',
  'process.c',
  'scripts.c',
  'values.c',
)
