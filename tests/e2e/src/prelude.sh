# Runs before each test's script. A job has a name, and its output ends up in NAME.log.
set -eu
declare -A pid input output

# start NAME COMMAND...: runs the command in the background, with its input held open.
start() {
    local name=$1 to from
    shift
    mkfifo "$PIPES/$name.in" "$PIPES/$name.out"
    # Without job control, a background command would ignore SIGINT.
    set -m
    (
        for other in "${input[@]}"; do exec {other}>&-; done
        exec "$@"
    ) <"$PIPES/$name.in" >"$PIPES/$name.out" 2>&1 &
    set +m
    pid[$name]=$!
    exec {to}>"$PIPES/$name.in" {from}<"$PIPES/$name.out"
    input[$name]=$to
    output[$name]=$from
}

# await NAME PATTERN: waits for a line of the job's output that matches the regular expression.
await() {
    local line
    while IFS= read -r -u "${output[$1]}" line; do
        printf '%s\n' "$line" >>"$1.log"
        if [[ $line =~ $2 ]]; then return; fi
    done
    echo "$1 ended before it printed '$2':" >&2
    cat "$1.log" >&2
    exit 1
}

# await_work NAME HUNDREDTHS: waits until the job has had so much more CPU time, however busy the machine is.
await_work() {
    local fields goal=
    while read -ra fields <"/proc/${pid[$1]}/stat"; do
        : "${goal:=$((fields[13] + fields[14] + $2))}"
        if ((fields[13] + fields[14] >= goal)); then return; fi
        sleep 0.05
    done
    exit 1
}

# tell NAME TEXT: writes to the job's input, with backslash escapes.
tell() { printf '%b' "$2" >&"${input[$1]}"; }

# finish NAME [STATUS]: closes the job's input, and waits for it to end with that status.
finish() {
    local to=${input[$1]} status=0
    exec {to}>&-
    unset "input[$1]"
    cat <&"${output[$1]}" >>"$1.log"
    wait "${pid[$1]}" || status=$?
    unset "pid[$1]"
    if [[ $status != "${2:-0}" ]]; then
        echo "$1 ended with status $status:" >&2
        cat "$1.log" >&2
        exit 1
    fi
}

# cache_program FILE: reads a program and its libraries into the guest's memory.
cache_program() { cat "$1" $(ldd "$1" | grep -o '/[^ ]*') >/dev/null; }

trap 'for job in "${pid[@]}"; do kill -KILL -- "-$job" || true; done' EXIT
