# bash reads this before a script, as $BASH_ENV. It keeps the hooks on the PYTHONPATH of the programs that the script
# starts, also after `export PYTHONPATH=.` and in `PYTHONPATH=. python train.py`.

# The slash at its end marks the entries that this file has added.
_profkit_hooks=${BASH_SOURCE[0]%/*}/
_profkit_wrapped=

_profkit_before_command() {
    [[ ${FUNCNAME[1]-} == _profkit_* || ${FUNCNAME[1]-=} == "$_profkit_wrapped" ]] && return
    [[ $_profkit_wrapped ]] && unset -f "$_profkit_wrapped"
    _profkit_wrapped=
    case $BASH_COMMAND in
        # Under `set -T`, every function would set the script's own trap off.
        trap*RETURN*) set +T; _profkit_remove_hooks; _profkit_before_command() { :; } ;;
        *PYTHONPATH*) _profkit_remove_hooks; _profkit_wrap_program ;;  # `cd $PYTHONPATH` must get the script's value.
        *) _profkit_add_hooks ;;
    esac
}

_profkit_add_hooks() {
    [[ ${PYTHONPATH-} == *"${_profkit_hooks%/}"* ]] || export PYTHONPATH="$_profkit_hooks${PYTHONPATH:+:$PYTHONPATH}"
}

_profkit_remove_hooks() {
    [[ ${PYTHONPATH-} == "$_profkit_hooks"* ]] || return
    local rest=${PYTHONPATH#"$_profkit_hooks"}
    export PYTHONPATH="${rest#:}"
}

# Until the next command, a function has the program's name. It runs after the command's words have been expanded.
_profkit_wrap_program() {
    local rest="$BASH_COMMAND " word
    while [[ $rest ]]; do
        word=${rest%% *} rest=${rest#* }
        word=${word//[\"\{\}]/}
        [[ $word == \$[A-Za-z_]* && ${word#?} != *[!A-Za-z0-9_]* ]] && word=${word#?} && word=${!word-}
        if [[ $word != *[!A-Za-z0-9_./-]* && $(type -t -- "$word") == file ]]; then
            _profkit_wrapped=$word _profkit_shell=${BASHPID-}
            eval "function $word { { _profkit_prepare || :; } 2>/dev/null; \$_profkit_start $word \"\$@\"; }"
            return
        fi
    done
}

_profkit_prepare() {
    unset -f "$_profkit_wrapped"
    _profkit_add_hooks
    # After `&`, the program must be the process that `$!` names.
    [[ ${BASHPID-} == "$_profkit_shell" ]] && _profkit_start=command || _profkit_start=exec
}

[[ -f ${PROFKIT_BASH_ENV-} ]] && . "$PROFKIT_BASH_ENV"
set -T
# Unseen by `set -x` and `set -e`, and `$_` keeps its value.
trap '{ _profkit_before_command "$_" || : "$_"; } 2>/dev/null' DEBUG
