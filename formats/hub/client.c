#include "formats/hub/client.h"

#include <curl/curl.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <openssl/evp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "base/table.h"
#include "formats/hub/endpoint.h"
#include "formats/shards.h"

#define MAX_ANSWER_BYTES (64 * MIB)
#define FIRST_PAUSE 0.25

enum {
    /* In a row, with no byte gained. A hub that has never answered is likely the wrong one. */
    MOST_FAULTS = 10,
    MOST_FIRST_FAULTS = 3,
    MOST_REDIRECTS = 8,
    LONGEST_PAUSE = 600,
    CONNECT_SECONDS = 15,
    STALL_SECONDS = 60,
};

struct hub_client {
    const char *name;
    struct reporter *reporter;
    struct endpoint endpoint;
    const char *origin; /* of the endpoint */
    atomic_bool has_answered, has_downloaded, ignores_ranges;

    pthread_mutex_t lock; /* for all below */
    struct arena arena;
    ARRAY(CURL *) idle;  /* each keeps its connections open */
    struct table places; /* by a file's path: a char ** for where the hub last sent us, or NULL */
};

/* One request, and its answer. */
struct exchange {
    struct arena arena;
    struct hub_transfer *transfer; /* its `begin` moves on; NULL for an answer of the API */
    struct buffer *answer;
    bool is_to_hub;
    const char *origin;

    long status;
    uint64_t position; /* in the file, of the body's next byte */
    const char *location, *error_code, *error_message, *next_query;
    double pause; /* that the server asks for */
    int write_errno;
    const char *fault; /* of the connection or the protocol */
};

/* ---- One request ---- */

/* "https://host:443", or NULL. It has no user name or password, so messages may show it. */
static const char *origin_of(const char *url, struct arena *arena)
{
    CURLU *parsed = must(curl_url());
    char *scheme = NULL, *host = NULL, *port = NULL;
    const char *origin = NULL;

    if (!curl_url_set(parsed, CURLUPART_URL, url, 0) &&
        !curl_url_get(parsed, CURLUPART_SCHEME, &scheme, 0) &&
        !curl_url_get(parsed, CURLUPART_HOST, &host, 0) &&
        !curl_url_get(parsed, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) &&
        matches_any(scheme, LIST("http", "https")))
        origin = arena_printf(arena, "%s://%s:%s", scheme, host, port);
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parsed);
    return origin;
}

static const char *value_of(const char *line, const char *name)
{
    size_t length = strlen(name);

    if (strncasecmp(line, name, length) != 0 || line[length] != ':')
        return NULL;
    return line + length + 1 + strspn(line + length + 1, " \t");
}

/* Only the query is taken, since a mirror may give the first hub's host here. */
static const char *next_query_in(const char *links, struct arena *arena)
{
    const char *relation = strstr(links, "rel=\"next\"");
    const char *query = relation ? memrchr(links, '?', relation - links) : NULL;

    return query ? arena_copy(arena, query + 1, strcspn(query + 1, ">")) : NULL;
}

static size_t take_header(char *bytes, size_t one, size_t size, void *context)
{
    struct exchange *exchange = context;
    char *line = arena_copy(&exchange->arena, bytes, size);
    const char *value;

    line[strcspn(line, "\r\n")] = '\0';
    if (starts_with(line, "HTTP/"))
        exchange->status = strtol(line + strcspn(line, " "), NULL, 10);
    else if ((value = value_of(line, "Content-Range")))
        exchange->position = strtoull(value + strcspn(value, " "), NULL, 10);
    else if ((value = value_of(line, "X-Error-Code")))
        exchange->error_code = value;
    else if ((value = value_of(line, "X-Error-Message")))
        exchange->error_message = value;
    else if ((value = value_of(line, "Link")) && !exchange->next_query)
        exchange->next_query = next_query_in(value, &exchange->arena);
    else if ((value = value_of(line, "Retry-After")))
        exchange->pause = (double)strtoul(value, NULL, 10);
    else if ((value = value_of(line, "RateLimit")) && strstr(value, "r=0;t="))
        exchange->pause = (double)strtoul(strstr(value, "r=0;t=") + strlen("r=0;t="), NULL, 10);
    return one * size;
}

static bool is_success(const struct exchange *exchange)
{
    return exchange->status == 200 || exchange->status == 206;
}

/* A server that ignores ranges sends the file from its start. False ends the request. */
static bool take_file_bytes(struct exchange *exchange, const char *bytes, size_t size)
{
    struct hub_transfer *transfer = exchange->transfer;
    uint64_t first = exchange->position, end = MIN(first + size, transfer->end);

    if (first > transfer->begin) {
        exchange->fault = "the server sent another part of the file";
        return false;
    }
    exchange->position += size;
    if (end <= transfer->begin)
        return first < transfer->end;
    if (write_at(transfer->fd, transfer->begin, bytes + (transfer->begin - first),
                 end - transfer->begin)) {
        exchange->write_errno = errno;
        return false;
    }
    transfer->begin = end;
    return true;
}

static size_t take_body(char *bytes, size_t one, size_t size, void *context)
{
    struct exchange *exchange = context;

    if (!is_success(exchange))
        return (exchange->position += size) < MAX_ANSWER_BYTES ? one * size : 0;
    if (exchange->transfer)
        return take_file_bytes(exchange, bytes, size) ? size : 0;
    buffer_append(exchange->answer, (struct span){ bytes, size });
    return exchange->answer->size < MAX_ANSWER_BYTES ? size : 0;
}

static bool is_cancelled(const struct hub_transfer *transfer)
{
    return transfer && transfer->is_cancelled && *transfer->is_cancelled;
}

static int check_cancelled(void *transfer, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d)
{
    (void)a, (void)b, (void)c, (void)d;
    return is_cancelled(transfer);
}

static void set_options(CURL *curl, const struct hub_client *client, struct exchange *exchange)
{
    const struct hub_transfer *transfer = exchange->transfer;

    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "requant/" REQUANT_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, check_cancelled);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, transfer);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    if (client->endpoint.certificates)
        curl_easy_setopt(curl, CURLOPT_CAINFO, client->endpoint.certificates);
    if (transfer)
        curl_easy_setopt(
            curl, CURLOPT_RANGE,
            short_printf("%" PRIu64 "-%" PRIu64, transfer->begin, transfer->end - 1).text);
    /* Redirects are ours to follow, so that the token goes to no other host or port. */
    if (exchange->is_to_hub && client->endpoint.token) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, client->endpoint.token);
    }
}

static CURL *borrow_handle(struct hub_client *client)
{
    pthread_mutex_lock(&client->lock);
    CURL *curl = client->idle.count ? client->idle.items[--client->idle.count] : curl_easy_init();
    pthread_mutex_unlock(&client->lock);
    return must(curl);
}

static void request(struct hub_client *client, struct exchange *exchange, const char *url)
{
    const char *origin = origin_of(url, &exchange->arena);
    char *location = NULL;

    *exchange = (struct exchange){ exchange->arena, exchange->transfer, exchange->answer,
                                   .is_to_hub = text_is(origin, client->origin), .origin = origin };
    if (exchange->answer)
        exchange->answer->size = 0;
    if (!origin) {
        exchange->fault = "the server sent us to a place that is not on the web";
        return;
    }
    CURL *curl = borrow_handle(client);

    set_options(curl, client, exchange);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    CURLcode code = curl_easy_perform(curl);

    if (code && !exchange->fault)
        exchange->fault =
            arena_printf(&exchange->arena, "%s (%s)", curl_easy_strerror(code), origin);
    if (!curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &location) && location)
        exchange->location = arena_printf(&exchange->arena, "%s", location);
    pthread_mutex_lock(&client->lock);
    array_push(&client->idle, curl);
    pthread_mutex_unlock(&client->lock);
}

/* ---- Redirects and retries ---- */

/* The hub limits its requests, and the storage that it sends us to does not. So that place is
 * remembered for each file. */
static void remember_place(struct hub_client *client, const char *path, const char *url)
{
    pthread_mutex_lock(&client->lock);
    const char **place = (const char **)table_get(&client->places, path);

    if (!place) {
        place = arena_allocate(&client->arena, 1, sizeof *place);
        table_add(&client->places, arena_printf(&client->arena, "%s", path), place);
    }
    *place = url ? arena_printf(&client->arena, "%s", url) : NULL;
    pthread_mutex_unlock(&client->lock);
}

static const char *remembered_place(struct hub_client *client, const char *path)
{
    pthread_mutex_lock(&client->lock);
    const char *const *place = table_get(&client->places, path);
    const char *url = place ? *place : NULL;

    pthread_mutex_unlock(&client->lock);
    return url;
}

static bool is_done(const struct exchange *exchange)
{
    const struct hub_transfer *transfer = exchange->transfer;

    return transfer ? transfer->begin == transfer->end : is_success(exchange) && !exchange->fault;
}

static void follow(struct hub_client *client, struct exchange *exchange, const char *path)
{
    const char *url = remembered_place(client, path);

    if (url)
        request(client, exchange, url);
    if (url && is_success(exchange))
        return;
    url = arena_printf(&exchange->arena, "%s%s", client->endpoint.url, path); /* it may expire */
    request(client, exchange, url);
    for (int i = 0; i < MOST_REDIRECTS && exchange->location; i++) {
        url = exchange->location;
        request(client, exchange, url);
    }
    if (exchange->status)
        client->has_answered = true;
    if (exchange->transfer)
        remember_place(client, path, is_success(exchange) && !exchange->is_to_hub ? url : NULL);
}

/* Says why, if asking again cannot help. */
static int check_refusal(const struct hub_client *client, const struct exchange *exchange,
                         const char *subject, struct error *err)
{
    long status = exchange->status;
    const char *code = exchange->error_code, *origin = client->origin;

    if (!exchange->is_to_hub && code && matches_any(code, LIST("GatedRepo", "RepoNotFound")))
        return refuse(err,
                      "%s: is gated, private or missing at %s, where the mirror sent us and the "
                      "token does not go; set HF_ENDPOINT to that, and HF_TOKEN",
                      subject, exchange->origin);
    if (!exchange->is_to_hub || status < 400 || status >= 500 || status == 408 || status == 429)
        return 0;
    if (text_is(code, "GatedRepo"))
        return refuse(err, "%s: is gated; " GATED_REMEDY, client->name);
    if (text_is(code, "RevisionNotFound"))
        return refuse(err, "%s: %s has no such revision; give a branch, a tag or a commit", subject,
                      origin);
    if (status == 401 && exchange->error_message &&
        starts_with(exchange->error_message, "Invalid credentials"))
        return refuse(err, "%s: %s does not accept the token; correct HF_TOKEN, or unset it",
                      subject, origin);
    if (status == 401 || status == 404)
        return refuse(err,
                      "%s: is not found at %s; check the name, or if the model is private, set "
                      "HF_TOKEN to a token that may read it",
                      subject, origin);
    return refuse(err, "%s: %s refuses it (HTTP %ld: %.300s); check HF_TOKEN and HF_ENDPOINT",
                  subject, origin, status,
                  exchange->error_message ? exchange->error_message : "no reason");
}

static const char *fault_of(struct exchange *exchange)
{
    if (exchange->status == 429)
        return "the hub's rate limit is reached";
    if (exchange->status >= 300)
        return arena_printf(&exchange->arena, "HTTP status %ld", exchange->status);
    return exchange->fault ? exchange->fault : "the answer ended early";
}

static int give_up(struct exchange *exchange, const char *subject, struct error *err)
{
    if (exchange->status == 429)
        return fail(
            err,
            "%s: %s; wait, or set HF_TOKEN for a higher limit, then run the same command again",
            subject, fault_of(exchange));
    return fail(err,
                "%s: cannot download: %s; check the network and https_proxy, or set HF_ENDPOINT to "
                "a mirror, then run the same command again",
                subject, fault_of(exchange));
}

static void pause_for(double seconds, const struct hub_transfer *transfer)
{
    enum { TICKS_A_SECOND = 20 };

    for (long tick = 0; tick < lround(seconds * TICKS_A_SECOND) && !is_cancelled(transfer); tick++)
        usleep(1000000 / TICKS_A_SECOND);
}

/* Only 206 answers a range. With 200, all the bytes before `begin` were downloaded in vain. */
static void warn_of_ignored_range(struct hub_client *client, const struct exchange *exchange,
                                  uint64_t begin)
{
    if (begin && exchange->status == 200 && !atomic_exchange(&client->ignores_ranges, true))
        report_warning(client->reporter,
                       "%s ignores byte ranges, so some bytes are downloaded many times; if that "
                       "is slow, set HF_ENDPOINT to another mirror, or download the model first",
                       exchange->origin);
}

static int persist(struct hub_client *client, struct exchange *exchange, const char *path,
                   const char *subject, struct error *err)
{
    const struct hub_transfer *transfer = exchange->transfer;

    for (int faults = 1;; faults++) {
        uint64_t before = transfer ? transfer->begin : 0;

        follow(client, exchange, path);
        warn_of_ignored_range(client, exchange, before);
        if (is_done(exchange))
            return 0;
        errno = exchange->write_errno;
        if (transfer && errno)
            return fail_errno(err, "%s: cannot write", transfer->fd_path);
        if (check_refusal(client, exchange, subject, err))
            return -1;
        faults = transfer && transfer->begin > before ? 1 : faults;
        double pause = fmax(ldexp(FIRST_PAUSE, faults - 1), exchange->pause);

        if (faults >= (client->has_answered ? MOST_FAULTS : MOST_FIRST_FAULTS) ||
            pause > LONGEST_PAUSE || is_cancelled(transfer))
            return give_up(exchange, subject, err);
        report_note(client->reporter, "%s: %s; trying again in %g s", subject, fault_of(exchange),
                    pause);
        pause_for(pause, transfer);
    }
}

int hub_get_answer(struct hub_client *client, const char *path, struct buffer *out,
                   const char **next_query, struct arena *arena, struct error *err)
{
    struct exchange exchange = { .answer = out };
    int status = persist(client, &exchange, path, client->name, err);

    *next_query = exchange.next_query ? arena_printf(arena, "%s", exchange.next_query) : NULL;
    arena_free(&exchange.arena);
    return status;
}

int hub_download(struct hub_client *client, struct hub_transfer transfer, struct error *err)
{
    struct exchange exchange = { .transfer = &transfer };
    int status =
        is_done(&exchange) ? 0 : persist(client, &exchange, transfer.path, transfer.file, err);

    /* A hub that gave us other files may relent, so what the job has done is to be kept. */
    if (status && client->has_downloaded)
        err->blame = BLAME_SYSTEM;
    if (!status && is_shard_name(transfer.path))
        client->has_downloaded = true;
    arena_free(&exchange.arena);
    return status;
}

/* ---- The client ---- */

struct hub_client *hub_client_open(const char *name, struct reporter *reporter, struct error *err)
{
    struct hub_client *client = allocate(1, sizeof *client);

    *client = (struct hub_client){ name, reporter, .lock = PTHREAD_MUTEX_INITIALIZER };
    curl_global_init(CURL_GLOBAL_DEFAULT);
    if (!endpoint_read(&client->endpoint, name, &client->arena, err)) {
        client->origin = origin_of(client->endpoint.url, &client->arena);
        if (client->origin)
            return client;
        error_add(err, BLAME_INPUT,
                  "HF_ENDPOINT is not a URL; give the hub's, as a browser shows it");
    }
    hub_client_close(client);
    return NULL;
}

void hub_client_close(struct hub_client *client)
{
    if (!client)
        return;
    for (size_t i = 0; i < client->idle.count; i++)
        curl_easy_cleanup(client->idle.items[i]);
    free(client->idle.items);
    table_free(&client->places);
    arena_free(&client->arena);
    free(client);
    curl_global_cleanup();
}

static bool add_file(EVP_MD_CTX *context, int fd)
{
    uint8_t bytes[64 * KIB];
    ssize_t got;

    for (off_t at = 0; (got = pread(fd, bytes, sizeof bytes, at)) > 0; at += got)
        EVP_DigestUpdate(context, bytes, got);
    return !got;
}

/* A blob id is the SHA-1 of "blob SIZE", a NUL, and the bytes. */
int hub_has_hash(int fd, const struct hub_entry *entry)
{
    EVP_MD_CTX *context = must(EVP_MD_CTX_new());
    bool is_blob = strlen(entry->hash) == SHA1_DIGITS;
    struct short_text prefix = short_printf("blob %" PRIu64, entry->size);
    uint8_t digest[EVP_MAX_MD_SIZE];
    char hex[2 * EVP_MAX_MD_SIZE + 1] = "";
    unsigned size = 0;

    EVP_DigestInit_ex(context, is_blob ? EVP_sha1() : EVP_sha256(), NULL);
    EVP_DigestUpdate(context, prefix.text, is_blob ? strlen(prefix.text) + 1 : 0);
    bool is_read = add_file(context, fd);

    EVP_DigestFinal_ex(context, digest, &size);
    EVP_MD_CTX_free(context);
    for (size_t i = 0; i < size; i++)
        snprintf(hex + 2 * i, 3, "%02x", digest[i]);
    return is_read ? text_is(hex, entry->hash) : -1;
}
