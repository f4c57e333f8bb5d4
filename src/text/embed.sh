#!/bin/sh
# embed.sh NAME FILE: prints C that defines NAME_text as the file's bytes and a NUL.
set -eu
bytes=$(od -An -v -tu1 "$2")
echo "const unsigned char $1_text[] = {"
echo "$bytes" | sed 's/[0-9][0-9]*/&,/g'
echo "0 };"
