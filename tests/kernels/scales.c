#include "quant/encoding.h"

#include <float.h>
#include <math.h>

#include "quant/int4.h"
#include "tests/kernels/check.h"

static void check_scale(float most, float largest, enum dtype dtype)
{
    float scale = symmetric_scale(most, largest, dtype == F16 ? PRECISION_F16 : PRECISION_BF16);
    float exact = most / largest, least_normal = dtype == F16 ? 0x1p-14f : FLT_MIN;
    const char *problem = NULL;

    if (!(scale >= FLT_MIN && isfinite(scale)))
        problem = "is not a positive, normal F32";
    else if (decode(dtype, encode(dtype, scale)) != scale)
        problem = "would be changed by a loader's cast";
    else if (most / scale > largest * (1 + 0.5 / 127))
        problem = "clips by over half an INT8 step";
    else if (exact >= least_normal && encode(dtype, scale) != encode(dtype, exact))
        problem = "is not the nearest";
    if (problem)
        report_failure("the %s scale %a of %a / %g %s", dtype_name(dtype), scale, most, largest,
                       problem);
}

static void check_int4_scale(float exact)
{
    float scale = nearest_int4_scale(exact);

    if (!(scale > 0) || decode(BF16, encode(BF16, scale)) != scale ||
        decode(F16, encode(F16, scale)) != scale ||
        fabsf(scale - exact) > fmaxf(0x1p-8f * exact, 0x1p-24f))
        report_failure("the INT4 scale %a of %a is far off, or not exact in both BF16 and FP16",
                       scale, exact);
}

/* Every finite magnitude of each dtype. */
void check_scales(void)
{
    static const enum dtype dtypes[] = { BF16, F16 };

    EACH (dtype, dtypes)
        for (uint64_t code = 0; isfinite(decode(*dtype, code)); code++) {
            check_scale((float)decode(*dtype, code), 127, *dtype);
            check_scale((float)decode(*dtype, code), 448, *dtype);
            if (decode(*dtype, code) < 60000)
                check_int4_scale((float)decode(*dtype, code) / 7);
        }
}
