#include "quant/floats.h"
#include "quant/kernels.h"

static uint16_t load_u16(const void *in, size_t i)
{
    uint16_t code;
    memcpy(&code, (const uint8_t *)in + 2 * i, sizeof code);
    return code;
}

static void store_u16(void *out, size_t i, uint16_t code)
{
    memcpy((uint8_t *)out + 2 * i, &code, sizeof code);
}

static float clamp(float value, float limit)
{
    return value > limit ? limit : value < -limit ? -limit : value;
}

static void from_e4m3_c(float *out, const void *in, size_t n, float scale)
{
    for (size_t i = 0; i < n; i++)
        out[i] = e4m3_to_f32(((const uint8_t *)in)[i]) * scale;
}

static void from_e5m2_c(float *out, const void *in, size_t n, float scale)
{
    for (size_t i = 0; i < n; i++)
        out[i] = e5m2_to_f32(((const uint8_t *)in)[i]) * scale;
}

static void from_i8_c(float *out, const void *in, size_t n, float scale)
{
    for (size_t i = 0; i < n; i++)
        out[i] = (float)((const int8_t *)in)[i] * scale;
}

static void from_u8_c(float *out, const void *in, size_t n, float scale)
{
    for (size_t i = 0; i < n; i++)
        out[i] = (float)(((const uint8_t *)in)[i] - 128) * scale;
}

static void from_i8_groups_c(float *out, const void *in, size_t n, struct scale_groups groups)
{
    for (size_t group = 0, i = 0; i < n; group++)
        for (size_t end = i + groups.width; i < end && i < n; i++)
            out[i] =
                ((float)((const int8_t *)in)[i] - groups.zero_points[group]) * groups.scales[group];
}

static void from_e5m2_groups_c(float *out, const void *in, size_t n, struct scale_groups groups)
{
    for (size_t group = 0, i = 0; i < n; group++)
        for (size_t end = i + groups.width; i < end && i < n; i++)
            out[i] = (e5m2_to_f32(((const uint8_t *)in)[i]) - groups.zero_points[group]) *
                     groups.scales[group];
}

static void from_indexed_i8_c(float *out, const void *in, size_t n, const void *index,
                              const struct affine *grids, size_t count)
{
    for (size_t i = 0; i < n; i++) {
        struct affine grid = grids[group_at(index, i, count)];
        out[i] = ((float)((const int8_t *)in)[i] - grid.zero_point) * grid.scale;
    }
}

static void transpose_c(float *out, size_t out_stride, const float *in, size_t in_stride,
                        size_t rows, size_t cols)
{
    for (size_t col = 0; col < cols; col++)
        for (size_t row = 0; row < rows; row++)
            memcpy(out + col * out_stride + row, in + row * in_stride + col, sizeof *out);
}

static void look_up_nibbles_c(uint8_t *out, const void *in, size_t n, const uint8_t table[16])
{
    for (size_t i = 0; i < n; i++)
        out[i] = table[((const uint8_t *)in)[i / 2] >> i % 2 * 4 & 15];
}

static void to_e4m3_c(uint8_t *out, const float *in, size_t n, float scale)
{
    for (size_t i = 0; i < n; i++)
        out[i] = f32_to_e4m3(clamp(in[i] / scale, E4M3_LARGEST));
}

static void to_i8_c(uint8_t *out, const float *in, size_t n, float scale)
{
    for (size_t i = 0; i < n; i++)
        out[i] = (uint8_t)(int)rintf(clamp(in[i] / scale, 127));
}

static float nearest_int4(float value)
{
    return rintf(value > 7 ? 7 : value < -8 ? -8 : value);
}

static void to_i4_c(uint8_t *out, const float *in, size_t n, float scale)
{
    for (size_t i = 0; i < n; i++)
        out[i] = (uint8_t)(int)nearest_int4(in[i] / scale);
}

static void int4_errors_c(float errors[TRIED_SCALES], const float *in, const float *importance,
                          size_t n, const float inverses[TRIED_SCALES])
{
    for (size_t k = 0; k < TRIED_SCALES; k++) {
        float sums[2] = { 0, 0 };
        for (size_t i = 0; i < n; i++) {
            float exact = in[i] * inverses[k], error = exact - nearest_int4(exact);
            sums[i % 2] += error * error * (importance ? importance[i] : 1);
        }
        errors[k] = sums[0] + sums[1];
    }
}

static void from_bf16_c(float *out, const void *in, size_t n)
{
    for (size_t i = 0; i < n; i++)
        out[i] = bf16_to_f32(load_u16(in, i));
}

static void from_f16_c(float *out, const void *in, size_t n)
{
    for (size_t i = 0; i < n; i++)
        out[i] = f16_to_f32(load_u16(in, i));
}

static void to_bf16_c(void *out, const float *in, size_t n)
{
    for (size_t i = 0; i < n; i++)
        store_u16(out, i, f32_to_bf16(in[i]));
}

static void to_f16_c(void *out, const float *in, size_t n)
{
    for (size_t i = 0; i < n; i++)
        store_u16(out, i, f32_to_f16(in[i]));
}

/* As integers, magnitudes keep their order, with NaN above infinity. */
static float max_magnitude_c(const float *in, size_t n)
{
    uint32_t most = 0;

    for (size_t i = 0; i < n; i++) {
        uint32_t bits = f32_bits(in[i]) & F32_MAGNITUDE;
        most = bits > most ? bits : most;
    }
    return f32_from_bits(most);
}

const struct kernels kernels_c = {
    .from_e4m3 = from_e4m3_c,
    .from_e5m2 = from_e5m2_c,
    .from_i8 = from_i8_c,
    .from_u8 = from_u8_c,
    .to_e4m3 = to_e4m3_c,
    .to_i8 = to_i8_c,
    .to_i4 = to_i4_c,
    .int4_errors = int4_errors_c,
    .from_bf16 = from_bf16_c,
    .from_f16 = from_f16_c,
    .to_bf16 = to_bf16_c,
    .to_f16 = to_f16_c,
    .from_i8_groups = from_i8_groups_c,
    .from_e5m2_groups = from_e5m2_groups_c,
    .from_indexed_i8 = from_indexed_i8_c,
    .transpose = transpose_c,
    .look_up_nibbles = look_up_nibbles_c,
    .max_magnitude = max_magnitude_c,
};
