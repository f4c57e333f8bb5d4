#include "src/cli/process.h"

#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/memory_cap.h"
#include "base/text.h"
#include "src/cli/console.h"

/* Ready-made, as text and as JSON: neither a signal handler nor a full heap can format. */
#define LAST_WORDS(message, status)                                                         \
    {                                                                                       \
        "\nrequant: error: " message "\n", "{\"type\":\"error\",\"message\":\"" message     \
                                           "\",\"ok\":false,\"exit_status\":" #status "}\n" \
    }

static const char *const out_of_memory[] =
    LAST_WORDS("out of memory; lower --threads or --max-memory", 1);
static const char *const interrupted[] =
    LAST_WORDS("stopped by SIGINT; the same command continues", 130);
static const char *const terminated[] =
    LAST_WORDS("stopped by SIGTERM; the same command continues", 143);

static bool is_json;

/* The refusal of a job that reaches the memory cap, made beforehand. */
static char cap_text[512], cap_json[512];

static void put(int fd, const char *text)
{
    ssize_t ignored = write(fd, text, strlen(text));
    (void)ignored;
}

static void say(const char *const words[2])
{
    put(STDERR_FILENO, words[is_json]);
}

static void exit_for_memory(void)
{
    say(out_of_memory);
    _exit(EXIT_FAILURE);
}

static void exit_at_cap(void)
{
    say(LIST(cap_text, cap_json));
    if (is_json)
        put(STDOUT_FILENO, cap_json);
    _exit(EXIT_BAD_INPUT);
}

void keep_under_cap(uint64_t cap, bool has_budget)
{
    static const char *const refusal[] =
        LAST_WORDS("the memory cap of %s is too low for this job; raise --max-memory", 2);

    snprintf(cap_text, sizeof cap_text, refusal[0], size_text(cap).text);
    snprintf(cap_json, sizeof cap_json, refusal[1], size_text(cap).text);
    /* A cap that the program alone fills is past keeping. A budget can still name a better one. */
    bool is_full = !memory_cap_can_hold(cap);
    if (is_full && !has_budget)
        exit_at_cap();
    memory_cap_set(cap, is_full ? NULL : exit_at_cap);
}

/* There is nothing to tidy: a run survives a kill at any moment. The first process of a container
 * cannot die of its own signal, and so exits as a shell would report it. */
static void stop(int number)
{
    say(number == SIGINT ? interrupted : terminated);
    raise(number);
    _exit(128 + number);
}

/* Otherwise a file would get a closed stream's number, and messages would be written into it. What
 * takes its place here can be neither read nor written, so the stream still acts as closed. */
static void occupy_closed_streams(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/", O_PATH) != fd)
            _exit(EXIT_FAILURE);
}

void prepare_process(bool speaks_json)
{
    struct sigaction stopping = { .sa_handler = stop, .sa_flags = SA_RESETHAND | SA_NODEFER };
    struct rlimit files;

    occupy_closed_streams();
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
