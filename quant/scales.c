#include "quant/scales.h"

#include <float.h>

#include "quant/floats.h"

/* Any scale suits a row of zeros; this one is normal in both dtypes. */
#define SCALE_OF_ZEROS 0x1p-14f

/* The nearest value of the dtype, or with `steps` = 1 the one after that. */
static float rounded(float value, enum precision precision, int steps)
{
    if (precision == PRECISION_F16)
        return f16_to_f32((uint16_t)(f32_to_f16(value) + steps));
    return bf16_to_f32((uint16_t)(f32_to_bf16(value) + steps));
}

float nearest_scale(float scale, enum precision precision)
{
    return rounded(scale, precision, 0);
}

float symmetric_scale(float max_magnitude, float largest, enum precision precision)
{
    if (max_magnitude == 0)
        return SCALE_OF_ZEROS;
    float exact = fmaxf(max_magnitude / largest, FLT_MIN); /* devices flush smaller ones to zero */
    float scale = rounded(exact, precision, 0);

    /* A normal scale is at most 2^-8 too small, which clips by under half an INT8 step. FP16's
     * subnormals are coarser, and rounding one of them down could clip by any amount. */
    return scale * (1 + 0x1p-8f) < exact ? rounded(exact, precision, 1) : scale;
}

float asymmetric_scale(float low, float high, enum precision precision)
{
    return symmetric_scale(high - low, 255, precision);
}

float zero_point_for(float low, float scale)
{
    return fminf(rintf(-low / scale), 255) - 128;
}
