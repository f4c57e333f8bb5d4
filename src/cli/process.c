#include "src/cli/process.h"

#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/host.h"
#include "base/memory.h"
#include "base/text.h"
#include "quant/matrix.h"

/* Ready-made, as text and as JSON: neither a signal handler nor a full heap can format. */
#define LAST_WORDS(message, status)                                                         \
    {                                                                                       \
        "\nrequant: error: " message "\n", "{\"type\":\"error\",\"message\":\"" message     \
                                           "\",\"ok\":false,\"exit_status\":" #status "}\n" \
    }

static const char *const out_of_memory[] =
    LAST_WORDS("out of memory; lower --threads or --max-memory", 1);
static const char *const too_few_addresses[] =
    LAST_WORDS("too little address space to start; raise the limit (ulimit -v)", 1);
static const char *const interrupted[] =
    LAST_WORDS("stopped by SIGINT; the same command continues", 130);
static const char *const terminated[] =
    LAST_WORDS("stopped by SIGTERM; the same command continues", 143);

static bool is_json;

static void say(const char *const words[2])
{
    ssize_t ignored = write(STDERR_FILENO, words[is_json], strlen(words[is_json]));
    (void)ignored;
}

static void exit_for_memory(void)
{
    say(out_of_memory);
    _exit(EXIT_FAILURE);
}

/* There is nothing to tidy: a run survives a kill at any moment. The first process of a container
 * cannot die of its own signal, and so exits as a shell would report it. */
static void stop(int number)
{
    say(number == SIGINT ? interrupted : terminated);
    raise(number);
    _exit(128 + number);
}

/* As it loads, OpenBLAS makes a reservation for every core unless this is set; our own threads do
 * not heed it. The environment cannot be changed this early, so the program starts again. */
static void spare_address_space(int argc, char **argv, char **variables)
{
    static char one_caller[] = "OMP_NUM_THREADS=1";
    struct rlimit limit;
    size_t count = 0;

    if (getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur == RLIM_INFINITY)
        return;
    if (!host_can_reserve(BLAS_RESERVATION)) {
        for (int i = 1; i < argc; i++)
            is_json |= text_is(argv[i], "--json");
        say(too_few_addresses);
        _exit(EXIT_FAILURE);
    }
    if (text_is(variables[0], one_caller))
        return;
    while (variables[count])
        count++;
    char **wider = allocate(count + 2, sizeof *wider);
    wider[0] = one_caller;
    memcpy(wider + 1, variables, count * sizeof *wider);
    execve((const char *)getauxval(AT_EXECFN), argv, wider); // NOLINT(performance-no-int-to-ptr)
    free(wider);
}

typedef void early_hook(int argc, char **argv, char **variables);
static early_hook *const before_libraries __attribute__((section(".preinit_array"), used)) =
    spare_address_space;

void prepare_process(bool speaks_json)
{
    struct sigaction stopping = { .sa_handler = stop, .sa_flags = SA_RESETHAND | SA_NODEFER };
    struct rlimit files;

    is_json = speaks_json;
    on_out_of_memory(exit_for_memory);
    mallopt(M_MMAP_THRESHOLD, MIB); /* large buffers go back to the system when freed */
    setvbuf(stderr, NULL, _IOLBF, 0);
    sigaction(SIGINT, &stopping, NULL);
    sigaction(SIGTERM, &stopping, NULL);
    signal(SIGXFSZ, SIG_IGN); /* a write then fails with EFBIG, which we report */
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) { /* every shard stays open */
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}
