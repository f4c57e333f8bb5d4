#include "src/job/inspect_model.h"

#include <inttypes.h>
#include <string.h>

#include "formats/hub/hub.h"
#include "formats/view.h"
#include "src/model/model.h"
#include "src/plan/planner.h"
#include "src/text/samples.h"
#include "src/verify/verify.h"

const char *const kind_names[KIND_COUNT] = {
    [KIND_EXPERTS] = "experts",      [KIND_MLP] = "mlp",      [KIND_ATTENTION] = "attention",
    [KIND_EMBEDDING] = "embedding",  [KIND_HEAD] = "head",    [KIND_ROUTER] = "routers",
    [KIND_PREDICTOR] = "prediction", [KIND_TOWER] = "towers", [KIND_NORM] = "norms",
    [KIND_OTHER] = "other",
};

static enum layer_kind kind_of(const char *tensor, struct shape shape, json_object *config)
{
    struct module_name module = module_of(tensor);
    enum role role = role_of(module.text);

    if (role == ROLE_TOWER)
        return KIND_TOWER;
    if (is_mtp(tensor, config))
        return KIND_PREDICTOR;
    /* The scales of a stack have its rank. */
    if (experts_prefix(tensor) || stacks_experts(module.text, shape) ||
        stacks_experts(tensor, shape))
        return KIND_EXPERTS;
    if (role == ROLE_EMBEDDING || role == ROLE_HEAD)
        return role == ROLE_HEAD ? KIND_HEAD : KIND_EMBEDDING;
    if (role == ROLE_ROUTER)
        return KIND_ROUTER;
    if (strstr(last_part(module.text, '.'), "norm"))
        return KIND_NORM;
    if (is_attention(tensor))
        return KIND_ATTENTION;
    return role == ROLE_PROJECTION ? KIND_MLP : KIND_OTHER;
}

/* Where tensors could not be paired with their scales, every stored number counts as a parameter.
 */
static void count_tensors(struct inspection *result)
{
    const struct checkpoint *checkpoint = result->checkpoint;
    bool is_assembled = checkpoint->by_name.count > 0;

    for (size_t i = 0; i < checkpoint->shards.tensors.count; i++) {
        const struct stored_tensor *stored = &checkpoint->shards.tensors.items[i];
        result->bytes += stored->size;
        result->by_dtype[stored->dtype] += stored->size;
        result->by_kind[kind_of(stored->name, stored->shape, checkpoint->config)] += stored->size;
        result->parameters += is_assembled ? 0 : shape_elements(stored->shape);
    }
    if (is_assembled)
        result->parameters = checkpoint_parameters(checkpoint);
}

static struct short_text describe_scales(const struct tensor *tensor)
{
    struct scale_block block = tensor->grid.block;

    if (block.cols == tensor->cols && (block.rows == 1 || tensor->grid.rows == 1))
        return short_printf("per %s", block.rows == 1 ? "row" : "matrix");
    if (block.rows == 1)
        return short_printf("in groups of %" PRIu64, block.cols);
    return short_printf("in blocks of %" PRIu64 "x%" PRIu64, block.rows, block.cols);
}

static const char *code_name(const struct tensor *tensor)
{
    if (tensor->packing)
        return tensor->packing->name;
    if (tensor->code == CODE_INT8)
        return "INT8";
    return tensor->code == CODE_E4M3 ? "FP8 E4M3" : "FP8 E5M2";
}

/* "INT4 in groups of 32, with zero points" */
static void count_encodings(struct inspection *result)
{
    const struct checkpoint *checkpoint = result->checkpoint;
    char name[256];

    result->encodings = must(json_object_new_object());
    for (size_t i = 0; i < checkpoint->tensors.count && checkpoint->by_name.count; i++) {
        const struct tensor *tensor = &checkpoint->tensors.items[i];
        if (!tensor->scale)
            continue;
        const struct tensor *stored = tensor->view ? &tensor->view->base : tensor;
        snprintf(name, sizeof name, "%s %s%s%s", code_name(stored), describe_scales(stored).text,
                 stored->zero_point ? ", with zero points" : "",
                 stored->group_index ? ", with g_idx" : "");
        json_set_count(result->encodings, name,
                       json_integer(result->encodings, name, 0) + shape_elements(tensor->shape));
    }
}

static const char *first_line(struct inspection *result, struct error *err)
{
    const char *line =
        has_error(err) ? arena_printf(&result->findings.arena, "%s", err->first.text) : NULL;

    *err = (struct error){ 0 };
    return line;
}

/* NULL if `quantize --method rtn` would take the model. */
static const char *why_not_rounded(struct inspection *result)
{
    struct plan_options options = { .scheme = DEFAULT_SCHEME,
                                    .method = METHOD_RTN,
                                    .format = FORMAT_COMPRESSED_TENSORS };
    struct plan_inputs inputs = { .source = result->checkpoint,
                                  .side = &result->side,
                                  .options = &options };
    struct error err = { 0 };

    if (!result->checkpoint->by_name.count)
        return "its tensors cannot be read";
    plan_free(plan_make(&inputs, &silent_reporter, &err));
    return first_line(result, &err);
}

static void inspect_folder(struct inspection *result, struct reporter *reporter)
{
    struct checkpoint *checkpoint = result->checkpoint;
    struct target any = { 0 };
    struct error err = { 0 };

    check_folder(checkpoint, &any, &result->findings);
    if (side_files_open(&result->side, checkpoint->folder, &checkpoint->shards, reporter, &err))
        findings_take(&result->findings, FINDING_PROBLEM, &err);
    tokenizer_is_usable(checkpoint->folder, &err);
    result->why_no_tokenizer = first_line(result, &err);
    if (checkpoint->by_name.count)
        model_close(model_open(checkpoint, &err));
    result->why_not_run =
        checkpoint->by_name.count ? first_line(result, &err) : "its tensors cannot be read";
}

int inspect_model(const char *path, const struct resources *resources, struct inspection *result,
                  struct error *err)
{
    struct error found = { 0 };

    if (!path_exists(hub_local_path(path)))
        return refuse(err, "%s: no such folder or file; check the path", path);
    if (ends_with(hub_local_path(path), ".json"))
        return refuse(err,
                      "%s: inspect reads the weights' headers, so give the model's folder; "
                      "`requant fit` can go by a config alone",
                      path);
    struct checkpoint *checkpoint = result->checkpoint = checkpoint_locate(path, err);
    if (!checkpoint)
        return -1;
    if (checkpoint->folder) {
        inspect_folder(result, resources->reporter);
    } else {
        result->why_not_run = result->why_no_tokenizer = "it is a lone file";
        if (shards_open_file(&checkpoint->shards, checkpoint->path, &found) ||
            checkpoint_assemble(checkpoint, &found))
            findings_take(&result->findings, FINDING_PROBLEM, &found);
    }
    if (result->why_not_run)
        result->why_not_rounded = why_not_rounded(result);
    count_tensors(result);
    count_encodings(result);
    return 0;
}

void inspection_free(struct inspection *result)
{
    json_object_put(result->encodings);
    side_files_close(&result->side);
    findings_free(&result->findings);
    checkpoint_close(result->checkpoint);
}
