# shellcheck shell=bash
# Bash completion for requant. Commands, flags and names all come from the program itself.

# _requant_words PROGRAM COMMAND PREVIOUS CURRENT: prints the candidates, or fails for a path.
_requant_words() {
    local program=$1 command=$2 previous=$3 current=$4 flags
    if ((COMP_CWORD == 1)); then
        "$program" --help | sed -n '/^Commands:/,/^$/s/^  \([a-z]*\) .*/\1/p'
        echo --help --version
        return
    fi
    # Each line is a flag and then, unless it is a switch, the kind of its value.
    flags=$("$program" "$command" --help | grep -oE '^  --[a-z-]+( [A-Z]+)?')
    case $(awk -v flag="$previous" '$1 == flag { print $2 }' <<<"$flags") in
    "") [[ $current == -* ]] && awk '{ print $1 }' <<<"$flags" ;;
    FILE | DIR) return 1 ;;
    # The refusal of a bad name lists the good ones.
    NAME) "$program" "$command" "$previous=????????" 2>&1 | sed -n 's/.* of //p' | tr -d , || true ;;
    esac
}

_requant() {
    local current=$2 previous=$3 words
    # Bash cuts --flag=value into three words.
    [[ $current == = ]] && current=
    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}
    COMPREPLY=()
    if words=$(_requant_words "${1/#\~/$HOME}" "${COMP_WORDS[1]}" "$previous" "$current" 2>/dev/null); then
        mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
    else
        compopt -o default
    fi
}

complete -F _requant requant
