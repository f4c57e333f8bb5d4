/* Choosing quantization scales. */
#pragma once

/* Loaders cast scales to the model's dtype. A scale is therefore rounded to that dtype before
 * any code is computed from it, so that they multiply by exactly what we divided by. */
enum precision { PRECISION_BF16, PRECISION_F16 };

#define INT8_LARGEST 127.0f

/* The value of the dtype that is nearest to `scale`. */
float nearest_scale(float scale, enum precision precision);

/* A finite, positive scale that takes `max_magnitude` to the code `largest`. For FP16, the
 * quotient of the two must be in range. */
float symmetric_scale(float max_magnitude, float largest, enum precision precision);

/* The same for activations from `low` to `high`, a range that holds 0, over all 256 codes. */
float asymmetric_scale(float low, float high, enum precision precision);

/* The code of 0 that puts `low` at -128. */
float zero_point_for(float low, float scale);
