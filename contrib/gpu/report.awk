# Turns lines of "WAY LIBRARY time PATTERN BYTES NANOSECONDS" into a table, and holds the largest size to its targets.

$3 == "library" && index($4, "/" $2 "/lib/") == 0 { print "a run for " $2 " has loaded " $4; failed = 1 }

$3 == "time" {
    ns[$1, $2, $4, $5] = $6
    if ($2 == "rucx") rows[++count] = $1 SUBSEP $4 SUBSEP $5
    if ($5 + 0 > largest + 0) largest = $5
}

function at_largest(way, pattern) { return ns[way, "rucx", pattern, largest] + 0 }

function longer(a, b) { return a > b ? a : b }

function hold(what, reference, way, target,    ours, share) {
    ours = at_largest(way, "gpu-stream")
    share = ours ? reference / ours : 0
    printf "%s: %.0f%%, and the target is %d%%\n", what, 100 * share, target
    if (share == 0 || (is_real && 100 * share < target)) failed = 1
}

END {
    printf "%-4s %-14s %9s %11s %8s %11s %9s\n", "way", "pattern", "bytes", "rucx, us", "GB/s", "UCX, us", "UCX/rucx"
    for (row = 1; row <= count; row++) {
        split(rows[row], key, SUBSEP)
        ours = ns[key[1], "rucx", key[2], key[3]]
        theirs = ns[key[1], "ucx", key[2], key[3]]
        printf "%-4s %-14s %9d %11.2f %8.2f", key[1], key[2], key[3], ours / 1000, key[3] / ours
        print theirs ? sprintf(" %11.2f %9.2f", theirs / 1000, theirs / ours) : ""
    }
    hold("IPC, as a share of a copy within the GPU", at_largest("ipc", "copy-within"), "ipc", 90)
    split("shm tcp", ways)
    for (index_of_way = 1; index_of_way <= 2; index_of_way++) {
        way = ways[index_of_way]
        leg = longer(at_largest(way, "host-stream"), longer(at_largest(way, "copy-out"), at_largest(way, "copy-in")))
        hold("Staging on " way ", as a share of its slower leg", leg, way, 80)
    }
    exit failed
}
