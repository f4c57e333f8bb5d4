#include "formats/hub/endpoint.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/input.h"

#define USUAL_ENDPOINT "https://huggingface.co"
#define SPACES " \t\r\n"

/* A static binary from Debian would not find the certificates of openEuler or Fedora. */
#define RPM_CERTIFICATES "/etc/pki/tls/certs/ca-bundle.crt"

/* The first of the variables that is set and not empty; or NULL. */
static const char *setting(const char *const *names)
{
    for (; *names; names++) {
        const char *value = getenv(*names);
        if (value && *value)
            return value;
    }
    return NULL;
}

static bool is_on(const char *name)
{
    const char *value = setting(LIST(name));

    return value && matches_any(value, LIST("1", "[Oo][Nn]", "[Yy][Ee][Ss]", "[Tt][Rr][Uu][Ee]"));
}

/* Where `hf auth login` saves the token. */
static const char *token_path(struct arena *arena)
{
    static const char *const places[][2] = { { "HF_TOKEN_PATH", "" },
                                             { "HF_HOME", "/token" },
                                             { "XDG_CACHE_HOME", "/huggingface/token" },
                                             { "HOME", "/.cache/huggingface/token" } };

    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (setting(LIST(places[i][0])))
            return arena_printf(arena, "%s%s", setting(LIST(places[i][0])), places[i][1]);
    return "";
}

static int take_token(struct endpoint *out, const char *text, const char *origin,
                      struct arena *arena, struct error *err)
{
    text += starts_with(text, UTF8_BOM) ? strlen(UTF8_BOM) : 0;
    text += strspn(text, SPACES);
    size_t length = 0;

    while (text[length] > ' ' && text[length] <= '~')
        length++;
    if (text[length + strspn(text + length, SPACES)])
        return refuse(err, "%s: the token has a space or a strange character in it; copy it again",
                      origin);
    out->token = length ? arena_copy(arena, text, length) : NULL;
    return 0;
}

static int read_token(struct endpoint *out, struct arena *arena, struct error *err)
{
    const char *given = setting(LIST("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")),
               *path = token_path(arena);
    size_t size;

    if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return 0;
    if (given)
        return take_token(out, given, "HF_TOKEN", arena, err);
    if (!path_exists(path))
        return 0;
    char *saved = read_whole_file(path, 16 * KIB, &size, err);
    int status = saved ? take_token(out, saved, path, arena, err) : -1;

    free(saved);
    return status;
}

int endpoint_read(struct endpoint *out, const char *name, struct arena *arena, struct error *err)
{
    const char *url = setting(LIST("HF_ENDPOINT"));

    *out = (struct endpoint){
        without_closing_slashes(url ? url : USUAL_ENDPOINT, arena),
        .certificates = setting(LIST("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")),
    };
    if (!out->certificates && path_exists(RPM_CERTIFICATES))
        out->certificates = RPM_CERTIFICATES;
    if (is_on("HF_HUB_OFFLINE"))
        return refuse(err,
                      "%s: HF_HUB_OFFLINE forbids downloads; unset it, or give the model's folder",
                      name);
    if (!matches_any(out->url, LIST("http://?*", "https://?*")))
        return refuse(err,
                      "HF_ENDPOINT does not start with https:// or http://; give the hub's URL");
    return read_token(out, arena, err);
}
