#include "quant/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

unsigned cpu_features(void)
{
#if defined(__x86_64__)
    unsigned a, b, c, d;
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C))
        return __builtin_cpu_supports("avx512f") ? CPU_AVX2 | CPU_AVX512 : CPU_AVX2;
    return 0;
#elif defined(__aarch64__)
    return CPU_NEON; /* part of the base architecture */
#else
    return 0;
#endif
}

struct kernels kernels_for(unsigned cpu)
{
#if defined(__x86_64__)
    if (cpu & CPU_AVX512) {
        struct kernels kernels = kernels_avx2;
        kernels.int4_errors = int4_errors_avx512;
        return kernels;
    }
    if (cpu & CPU_AVX2)
        return kernels_avx2;
#elif defined(__aarch64__)
    if (cpu & CPU_NEON)
        return kernels_neon;
#endif
    (void)cpu;
    return kernels_c;
}
