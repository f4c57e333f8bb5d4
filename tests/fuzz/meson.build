fuzz_targets = declare_dependency(
  link_with: static_library('fuzz_targets', 'bundle.c', 'targets.c', dependencies: job),
  dependencies: job,
)
replay = executable('replay', 'replay.c', dependencies: fuzz_targets)
test('replay', replay, args: meson.current_source_dir() / 'inputs', timeout: 600)

# Only clang can link this; scripts/fuzz asks for it.
executable(
  'fuzzer',
  'fuzzer.c',
  dependencies: fuzz_targets,
  link_args: '-fsanitize=fuzzer',
  build_by_default: false,
)
