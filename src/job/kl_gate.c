#include "src/job/kl_gate.h"

#include <sys/stat.h>

#include "src/job/evaluate_models.h"

static int compare(const struct kl_gate *gate, const char *source, const char *output,
                   const struct resources *resources, double *kl, struct error *err)
{
    const char *paths[] = { source, output };
    struct evaluate_request request = { paths,
                                        COUNT_OF(paths),
                                        .text = { gate->text_path, EVALUATION_SAMPLES,
                                                  SAMPLE_TOKENS },
                                        .needs_kl = true,
                                        .has_planned_downloads = true,
                                        .is_dry_run = !kl };
    struct evaluate_result result = { 0 };
    int status = evaluate_models(&request, resources, &result, err);

    if (!status && kl)
        *kl = result.models[1].kl;
    arena_free(&result.arena);
    return status;
}

static bool is_same_file(const char *one, const char *other)
{
    struct stat a, b;

    return one && other && !stat(one, &a) && !stat(other, &b) && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

int kl_gate_prepare(const struct kl_gate *gate, const char *source,
                    const struct text_request *calibration, const struct resources *resources,
                    struct error *err)
{
    struct stat status;

    if (!gate->is_set)
        return gate->text_path ? refuse(err, "--text is the text for --max-kl, which is not given; "
                                             "to calibrate on it, use --calib")
                               : 0;
    if (is_same_file(gate->text_path, calibration->path))
        return refuse(err,
                      "%s: is the calibration text too, on which the KL would be too low; give "
                      "--text another file, or leave it out",
                      gate->text_path);
    if (gate->text_path && !stat(gate->text_path, &status) && S_ISFIFO(status.st_mode))
        return refuse(err, "%s: is a pipe, and --max-kl reads it twice; save it to a file",
                      gate->text_path);
    if (compare(gate, source, source, resources, NULL, err))
        return err->blame == BLAME_INPUT
                   ? refuse(err, "--max-kl has to run the model, as `eval` does")
                   : -1;
    return 0;
}

int kl_gate_measure(const struct kl_gate *gate, const char *source, const char *output,
                    const struct resources *resources, double *kl, struct error *err)
{
    return compare(gate, source, output, resources, kl, err);
}
