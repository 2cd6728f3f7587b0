// The best logits of each row, in two launches. The first finds the maximum of each of 256 interleaved sets of tokens.
// The second collects every logit that reaches the 96th of those: at least 96, and seldom more than 150.

struct Params { width: u32, stride: u32, shares: u32, collects: u32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> logits: array<u32>;
@group(0) @binding(1) var<storage, read_write> maxima: array<u32>;
// For each row: how many were found, a spare word, and as many tokens and logits as fit.
@group(0) @binding(2) var<storage, read_write> found: array<atomic<u32>>;

const BAR_RANK = 96u;
const BATCH = 8u;
// That of negative infinity.
const PRUNED = 0x7fffffu;

var<workgroup> set_maxima: array<u32, THREADS>;
var<workgroup> bar: u32;

// Keys are ordered as their logits are, with both zeros alike and NaN above all.
fn key_of(bits: u32) -> u32 {
    let magnitude = bits & 0x7fffffffu;
    return select(select(bits | 0x80000000u, ~bits, bits > 0x80000000u), NONE, magnitude > INFINITY_BITS);
}

fn load_batch(first: u32) -> array<u32, BATCH> {
    var batch: array<u32, BATCH>;
    for (var i = 0u; i < BATCH; i++) {
        let token = first + i * params.shares * THREADS;
        batch[i] = select(~PRUNED, logits[group.y * params.stride + min(token, params.width - 1u)], token < params.width);
    }
    return batch;
}

fn find_maxima() {
    var most = PRUNED;
    for (var first = group.x * THREADS + thread; first < params.width; first += BATCH * params.shares * THREADS) {
        var batch = load_batch(first);
        for (var i = 0u; i < BATCH; i++) {
            most = max(most, key_of(batch[i]));
        }
    }
    maxima[(group.y * params.shares + group.x) * THREADS + thread] = most;
    if group.x == 0u && thread == 0u {
        atomicStore(&found[group.y * FOUND_WORDS], 0u);
    }
}

fn find_bar() {
    var own = 0u;
    for (var share = 0u; share < MOST_SHARES; share++) {
        own = max(own, maxima[(group.y * params.shares + min(share, params.shares - 1u)) * THREADS + thread]);
    }
    set_maxima[thread] = own;
    workgroupBarrier();
    // Of equal maxima, the earlier ranks higher.
    var rank = 0u;
    for (var other = 0u; other < THREADS; other++) {
        rank += u32(set_maxima[other] > own - u32(other < thread));
    }
    if rank == BAR_RANK - 1u {
        bar = own;
    }
    workgroupBarrier();
}

fn collect() {
    find_bar();
    let row = group.y * FOUND_WORDS;
    for (var first = group.x * THREADS + thread; first < params.width; first += BATCH * params.shares * THREADS) {
        var batch = load_batch(first);
        for (var i = 0u; i < BATCH; i++) {
            if key_of(batch[i]) >= max(bar, PRUNED + 1u) {
                let place = 2u + 2u * atomicAdd(&found[row], 1u);
                if place < FOUND_WORDS {
                    atomicStore(&found[row + place], first + i * params.shares * THREADS);
                    atomicStore(&found[row + place + 1u], batch[i]);
                }
            }
        }
    }
}

fn run() {
    if params.collects == 1u {
        collect();
    } else {
        find_maxima();
    }
}
