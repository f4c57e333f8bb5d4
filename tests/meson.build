check_kernels = executable(
  'check-kernels',
  'kernels/check.c',
  'kernels/inputs.c',
  'kernels/packed.c',
  'kernels/products.c',
  'kernels/scales.c',
  'kernels/table.c',
  'support/numbers.c',
  dependencies: quant,
)
test('kernels', check_kernels)
if get_option('kernels_only')
  subdir_done()
endif

print_tokens = executable('print-tokens', 'tools/print_tokens.c', dependencies: job)
subdir('fuzz')

# Sanitizers are for the product. The tests never free, and cannot preload a sanitized library.
unsanitized = ['b_sanitize=none']

fixtures_needs = [dependency('json-c', include_type: 'system'), cc.find_library('m')]
fixtures = declare_dependency(
  link_with: static_library(
    'fixtures',
    'support/files.c',
    'support/llama.c',
    'support/model.c',
    'support/numbers.c',
    include_directories: top,
    dependencies: fixtures_needs,
    override_options: unsanitized,
  ),
  include_directories: top,
  dependencies: fixtures_needs,
)
executable('make-demo', 'demo/make_demo.c', dependencies: fixtures, override_options: unsanitized)

criterion = dependency('criterion', required: get_option('tests'), include_type: 'system')
if not criterion.found()
  subdir_done()
endif

faults = shared_module(
  'faults',
  'support/faults.c',
  dependencies: cc.find_library('dl', required: false),
  override_options: unsanitized,
)

# Compiled again for the suite, which cannot link a sanitized library.
best_math = files(
  '../base/parallel.c',
  '../quant/cholesky.c',
  '../quant/encoding.c',
  '../quant/gemm.c',
  '../quant/gemm_c.c',
  '../quant/kernels_c.c',
  '../quant/gptq.c',
  '../quant/hessian.c',
  '../quant/int4.c',
  '../quant/scheme.c',
  '../quant/layer_math.c',
  '../quant/rotation.c',
)

unsanitized_simd = []
foreach name, flags : simd_flags
  unsanitized_simd += static_library(
    name,
    '../quant/' + name + '.c',
    c_args: flags,
    include_directories: top,
    override_options: unsanitized,
  )
endforeach

suite = executable(
  'suite',
  best_math,
  'support/ascend.c',
  'support/batch.c',
  'support/calibration.c',
  'support/expect.c',
  'support/golden.c',
  'support/mixture.c',
  'support/output.c',
  'support/run.c',
  'suite/arguments.c',
  'suite/ascend_output.c',
  'suite/ascend_sources.c',
  'suite/best.c',
  'suite/best_math.c',
  'suite/bookmarks.c',
  'suite/breakdowns.c',
  'suite/cache_scales.c',
  'suite/calibration.c',
  'suite/calibration_memory.c',
  'suite/calibration_rerun.c',
  'suite/carried.c',
  'suite/compression.c',
  'suite/config.c',
  'suite/destination.c',
  'suite/dialects.c',
  'suite/dtypes.c',
  'suite/evaluation.c',
  'suite/events.c',
  'suite/expert_reads.c',
  'suite/experts.c',
  'suite/fit.c',
  'suite/folders.c',
  'suite/four_bit_output.c',
  'suite/golden.c',
  'suite/headers.c',
  'suite/host_limits.c',
  'suite/launchers.c',
  'suite/inspect.c',
  'suite/layers.c',
  'suite/limits.c',
  'suite/memory.c',
  'suite/memory_cap.c',
  'suite/mixtures.c',
  'suite/names.c',
  'suite/packed_sources.c',
  'suite/parts.c',
  'suite/precision.c',
  'suite/raises.c',
  'suite/random_models.c',
  'suite/recipes.c',
  'suite/refused_encodings.c',
  'suite/released.c',
  'suite/reporting.c',
  'suite/rerun.c',
  'suite/rivals.c',
  'suite/rounding.c',
  'suite/runnable.c',
  'suite/schemes.c',
  'suite/scripts.c',
  'suite/servers.c',
  'suite/shards.c',
  'suite/side_files.c',
  'suite/statistics.c',
  'suite/storage.c',
  'suite/targets.c',
  'suite/text.c',
  'suite/threads.c',
  'suite/typos.c',
  'suite/unrecognised.c',
  'suite/verify_files.c',
  'suite/verify_rules.c',
  'suite/windows.c',
  c_args: [
    '-DREQUANT_PATH="@0@"'.format(requant.full_path()),
    '-DFAULTS_PATH="@0@"'.format(faults.full_path()),
    '-DPRINT_TOKENS_PATH="@0@"'.format(print_tokens.full_path()),
    '-DGOLDEN_PATH="@0@"'.format(meson.current_source_dir() / 'golden'),
    '-DRELEASE_PATH="@0@"'.format(meson.current_source_dir() / 'release/0.3.0.tar.gz'),
    '-DIS_SANITIZED=@0@'.format(get_option('b_sanitize') != 'none'),
  ],
  dependencies: [
    fixtures,
    criterion,
    dependency('libpcre2-8'),
    dependency('libxxhash'),
    dependency('libzstd'),
    dependency('openmp'),
  ],
  link_with: unsanitized_simd,
  override_options: unsanitized + ['optimization=1'],
)
test('suite', suite, depends: [requant, faults, print_tokens], timeout: 600)
