project(
  'requant',
  'c',
  version: '0.4.0',
  license: 'Apache-2.0',
  meson_version: '>=0.56',
  default_options: ['c_std=c11', 'buildtype=debugoptimized', 'optimization=3', 'warning_level=2'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-D_FILE_OFFSET_BITS=64',
  '-DREQUANT_VERSION="@0@"'.format(meson.project_version()),
  # A fused multiply-add rounds once instead of twice, so results would differ between CPUs.
  '-ffp-contract=off',
  cc.get_supported_arguments('-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla'),
  language: 'c',
)
top = include_directories('.')

if not get_option('kernels_only')
  subdir('base')
endif
subdir('quant')
if not get_option('kernels_only')
  subdir('formats')
  subdir('src')
  requant = executable('requant', cli_sources, dependencies: job, install: true)

  # For `scripts/bench cores`.
  traced = ['calibration_run', 'free', 'gemm_multiply', 'multiply_packed', 'pread64', 'pwrite64']
  executable(
    'requant-trace',
    cli_sources,
    'scripts/benchmarks/trace.c',
    link_args: '-Wl,--wrap=' + ',--wrap='.join(traced),
    dependencies: job,
    build_by_default: false,
  )

  manual = get_option('datadir') / 'doc/requant'
  install_man('docs/requant.1')
  install_data('README.md', 'README.zh-CN.md', 'LICENSE', install_dir: manual)
  install_subdir('docs', install_dir: manual, exclude_files: 'requant.1')
  install_data(
    'scripts/completion.bash',
    rename: 'requant',
    install_dir: get_option('datadir') / 'bash-completion/completions',
  )
endif
subdir('tests')
