# Only these files are compiled for an instruction set that the host may lack.
simd = []
if host_machine.cpu_family() == 'x86_64'
  simd += static_library(
    'quant_avx2',
    'kernels_avx2.c',
    c_args: ['-mavx2', '-mf16c'],
    include_directories: top,
  )
  simd += static_library(
    'quant_avx512',
    'kernels_avx512.c',
    c_args: '-mavx512f',
    include_directories: top,
  )
elif host_machine.cpu_family() == 'aarch64'
  simd += static_library('quant_neon', 'kernels_neon.c', include_directories: top)
endif

# Neither changes a result: we read no errno and no exception flags. Loops then vectorise.
vector_flags = ['-fno-math-errno', '-fno-trapping-math']

quant = declare_dependency(
  link_with: static_library(
    'quant',
    'encoding.c',
    'int4.c',
    'kernels.c',
    'kernels_c.c',
    'scheme.c',
    'sensitivity.c',
    link_whole: simd,
    c_args: vector_flags + ['-fopenmp-simd'],
    include_directories: top,
  ),
  include_directories: top,
  dependencies: cc.find_library('m'),
)

if not get_option('kernels_only')
  # openEuler and Fedora have no .pc file. Their OpenMP build is libopenblaso; libopenblas is serial.
  openblas = cc.find_library('openblaso', has_headers: 'openblas/cblas.h', required: false)
  cblas_header = 'openblas/cblas.h'
  if not openblas.found()
    openblas = dependency('openblas', include_type: 'system')
    cblas_header = 'cblas.h'
  endif
  blas = declare_dependency(
    dependencies: openblas,
    compile_args: '-DCBLAS_HEADER=<@0@>'.format(cblas_header),
  )

  math_needs = [quant, blas, dependency('openmp')]
  calibration_math = declare_dependency(
    link_with: static_library(
      'calibration_math',
      'channels.c',
      'delta_rule.c',
      'gptq.c',
      'hessian.c',
      'layer_math.c',
      'matrix.c',
      'rope.c',
      'rotation.c',
      'routing.c',
      'smoothing.c',
      c_args: vector_flags,
      dependencies: math_needs,
    ),
    dependencies: math_needs,
  )
endif
