#include "tests/support/expect.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <float.h>
#include <math.h>
#include <pcre2.h>
#include <string.h>

void expect_layout(const struct tensor *found, enum dtype dtype, struct shape shape)
{
    cr_assert_eq(found->dtype, dtype, "%s%s is %s, not %s", current_case(), found->name,
                 dtype_name(found->dtype), dtype_name(dtype));
    cr_assert(found->shape.rank == shape.rank &&
                  memcmp(found->shape.dims, shape.dims, sizeof shape.dims) == 0,
              "%s%s has the wrong shape", current_case(), found->name);
}

/* Criterion's assertions cost too much to make one for each element. */
static void expect_code(const struct tensor *tensor, size_t i, uint64_t found, uint64_t wanted)
{
    if (found != wanted)
        cr_assert_fail("%s%s: element %zu is %#zx, not %#zx", current_case(), tensor->name, i,
                       (size_t)found, (size_t)wanted);
}

void expect_cast(const struct tensor *source, const struct tensor *found, enum dtype dtype)
{
    bool is_copy = source->dtype == dtype && source->data;

    expect_layout(found, dtype, source->shape);
    for (size_t i = 0, count = element_count(source->shape); i < count; i++)
        expect_code(found, i, load_code(dtype, found->data, i),
                    is_copy ? load_code(dtype, source->data, i)
                            : encode(dtype, weight_at(source, i)));
}

/* The nearest scale, except among FP16's subnormals, where the next one up avoids clipping. */
static void expect_scale(const struct tensor *scales, size_t row, float exact)
{
    uint64_t found = load_code(scales->dtype, scales->data, row);
    uint64_t nearest = encode(scales->dtype, fmaxf(exact, FLT_MIN));
    bool would_clip = decode(scales->dtype, nearest) * (1 + 0x1p-8) < exact;

    if (exact > 0)
        expect_code(scales, row, found, nearest + would_clip);
    if (!(value_at(scales, row) > 0 && isfinite(value_at(scales, row))))
        cr_assert_fail("%s%s: row %zu has %g", current_case(), scales->name, row,
                       value_at(scales, row));
}

static void expect_row(const struct tensor *source, const struct tensor *codes,
                       const struct tensor *scales, size_t row)
{
    size_t cols = source->shape.dims[1], stride = tensor_bytes(codes) / codes->shape.dims[0];
    enum dtype format = codes->dtype == E4M3 ? E4M3 : I8;
    float largest = format == E4M3 ? 448 : 127, most = 0, scale = (float)value_at(scales, row);
    uint64_t offset = codes->dtype == I32 ? 128 : 0;

    for (size_t col = 0; col < cols; col++)
        most = fmaxf(most, fabsf(weight_at(source, row * cols + col)));
    expect_scale(scales, row, most / largest);
    for (size_t col = 0; col < cols; col++) {
        float quotient = weight_at(source, row * cols + col) / scale;
        uint64_t code = encode(format, fmaxf(fminf(quotient, largest), -largest));
        expect_code(codes, row * cols + col, codes->data[row * stride + col],
                    (code + offset) % 256);
    }
    for (size_t at = row * stride + cols; at < (row + 1) * stride; at++)
        expect_code(codes, at, codes->data[at], 0);
}

/* Returns how many tensors stand for the layer. */
static size_t expect_rounded(const struct tensor *source, const struct model *output,
                             const char *scheme, enum dtype dtype)
{
    size_t rows = source->shape.dims[0], cols = source->shape.dims[1];
    bool is_packed = strcmp(scheme, "w8a16") == 0;
    struct tensor *codes =
        get_tensor(output, text("%s%s", source->name, is_packed ? "_packed" : ""));
    struct tensor *scales = get_tensor(output, text("%s_scale", source->name));

    expect_layout(scales, dtype, SHAPE(rows, 1));
    cr_assert_eq(scales->shard, codes->shard, "%s is not beside its weight", scales->name);
    if (is_packed) {
        struct tensor *shape = get_tensor(output, text("%s_shape", source->name));
        expect_layout(codes, I32, SHAPE(rows, (cols + 3) / 4));
        expect_layout(shape, I64, SHAPE(2));
        expect_code(shape, 0, load_code(I64, shape->data, 0), rows);
        expect_code(shape, 1, load_code(I64, shape->data, 1), cols);
    } else {
        expect_layout(codes, strcmp(scheme, "fp8") == 0 ? E4M3 : I8, source->shape);
    }
    for (size_t row = 0; row < rows; row++)
        expect_row(source, codes, scales, row);
    return is_packed ? 3 : 2;
}

/* As Python's re.match(), which is anchored at the start only. */
static bool regex_matches(const char *regex, const char *name)
{
    PCRE2_SIZE at;
    int problem;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)regex, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED,
                                     &problem, &at, NULL);

    cr_assert(code, "bad regex %s", regex);
    return pcre2_match(code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0,
                       pcre2_match_data_create(1, NULL), NULL) >= 0;
}

bool is_ignored(const struct model *output, const char *module)
{
    json_object *entries = json_at(output->config, "/quantization_config/ignore");

    for (size_t i = 0; i < json_object_array_length(entries); i++) {
        const char *entry = string_at(entries, text("/%zu", i));
        if (matches("re:*", entry) ? regex_matches(entry + 3, module) : strcmp(entry, module) == 0)
            return true;
    }
    return false;
}

static size_t expect_tensor(const struct tensor *source, const struct model *output,
                            const char *scheme, enum dtype dtype, const char *modules)
{
    bool is_layer = scheme && source->shape.rank == 2 && matches("*.weight", source->name);
    const char *module =
        is_layer ? text("%.*s", (int)(strlen(source->name) - strlen(".weight")), source->name) : "";
    bool is_rounded = is_layer && matches(modules, module);
    bool is_cast = source->scale || source->dtype == BF16 || source->dtype == F16;

    if (is_layer && !matches("*embed?(_tokens)", module))
        cr_assert_eq(is_ignored(output, module), !is_rounded, "%s%s against %s", current_case(),
                     module, string_at(output->config, "/quantization_config/ignore"));
    if (is_rounded)
        return expect_rounded(source, output, scheme, dtype);
    expect_cast(source, get_tensor(output, source->name), is_cast ? dtype : source->dtype);
    return 1;
}

struct model *expect_quantized(const struct model *source, const char *folder, const char *scheme,
                               enum dtype dtype, const char *modules)
{
    struct model *output = read_output(folder);
    size_t wanted = 0, found = 0;

    EACH_TENSOR (tensor, source)
        wanted += tensor->is_part ? 0 : expect_tensor(tensor, output, scheme, dtype, modules);
    EACH_TENSOR (tensor, output)
        found++;
    cr_assert_eq(found, wanted, "%s%zu tensors, not %zu", current_case(), found, wanted);
    return output;
}

struct model *expect_converted(const struct model *source, const char *folder, enum dtype dtype)
{
    struct model *output = expect_quantized(source, folder, NULL, dtype, NULL);

    cr_assert_null(json_at(output->config, "/quantization_config"));
    return output;
}

struct model *check_convert(const struct model *source)
{
    remove_tree("out");
    write_model(source, "src");
    expect_success(REQUANT(CONVERT()));
    return expect_converted(source, "out", BF16);
}

struct model *check_quantize(const struct model *source, const char *modules)
{
    remove_tree("out");
    write_model(source, "src");
    expect_success(REQUANT(QUANTIZE()));
    return expect_quantized(source, "out", "w8a8", BF16, modules);
}

void expect_early_refusal(const char *const *words, const char *const *phrases)
{
    expect_exit(REQUANT(words), 2, phrases);
    cr_assert(!exists("out"), "%sa refused run created its folder", current_case());
}

void expect_json(json_object *found, const char *wanted)
{
    cr_assert(json_object_equal(found, parse_json(wanted)), "%s%s\nis not\n%s", current_case(),
              json_object_to_json_string(found), wanted);
}
