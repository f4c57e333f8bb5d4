# Only these files are compiled for an instruction set that the host may lack.
simd = []
if host_machine.cpu_family() == 'x86_64'
  simd += static_library(
    'quant_avx2',
    'kernels_avx2.c',
    c_args: ['-mavx2', '-mf16c'],
    include_directories: top,
  )
elif host_machine.cpu_family() == 'aarch64'
  simd += static_library('quant_neon', 'kernels_neon.c', include_directories: top)
endif

quant = declare_dependency(
  link_with: static_library(
    'quant',
    'kernels.c',
    'kernels_c.c',
    'scales.c',
    link_whole: simd,
    include_directories: top,
  ),
  include_directories: top,
  dependencies: cc.find_library('m'),
)

if not get_option('kernels_only')
  math_needs = [quant, dependency('openmp'), dependency('openblas', include_type: 'system')]
  calibration_math = declare_dependency(
    link_with: static_library(
      'calibration_math',
      'channels.c',
      'gptq.c',
      'hessian.c',
      'layer_math.c',
      'matrix.c',
      'rope.c',
      'rotation.c',
      'rounding.c',
      'routing.c',
      'smoothing.c',
      # Neither changes a result: we read no errno and no exception flags. Loops then vectorise.
      c_args: ['-fno-math-errno', '-fno-trapping-math'],
      dependencies: math_needs,
    ),
    dependencies: math_needs,
  )
endif
