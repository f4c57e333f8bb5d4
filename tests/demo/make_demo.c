/* Writes the block-FP8 checkpoint that `scripts/run` shows the program on. */
#include <stdio.h>

#include "tests/support/llama.h"

int main(int argc, char **argv)
{
    if (argc != 2) {
        fputs("Usage: make-demo FOLDER\n", stderr);
        return 2;
    }
    write_model(LLAMA(.layers = 4, .hidden = 512, .intermediate = 1408, .vocabulary = 1000,
                      .is_fp8 = true, .is_sharded = true),
                argv[1]);
    write_text(text("%s/generation_config.json", argv[1]), "{\"do_sample\": false}\n");
    return 0;
}
