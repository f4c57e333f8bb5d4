# Only these files are compiled for an instruction set that the host may lack.
simd_flags = {}
if host_machine.cpu_family() == 'x86_64'
  simd_flags = {
    'kernels_avx2': ['-mavx2', '-mf16c'],
    'kernels_avx512': ['-mavx512f'],
    'gemm_avx2': ['-mavx2', '-mfma'],
    'gemm_avx512': ['-mavx512f'],
    'gemm_avx512_bf16': ['-mavx512bw', '-mavx512bf16'],
  }
elif host_machine.cpu_family() == 'aarch64'
  simd_flags = { 'kernels_neon': [], 'gemm_neon': [] }
endif
simd = []
foreach name, flags : simd_flags
  simd += static_library(name, name + '.c', c_args: flags, include_directories: top)
endforeach

# Neither changes a result: we read no errno and no exception flags. Loops then vectorise.
vector_flags = ['-fno-math-errno', '-fno-trapping-math']

quant = declare_dependency(
  link_with: static_library(
    'quant',
    'encoding.c',
    'gemm.c',
    'gemm_c.c',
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
  math_needs = [quant, base]
  calibration_math = declare_dependency(
    link_with: static_library(
      'calibration_math',
      'channels.c',
      'cholesky.c',
      'delta_rule.c',
      'gptq.c',
      'hessian.c',
      'layer_math.c',
      'noise.c',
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
