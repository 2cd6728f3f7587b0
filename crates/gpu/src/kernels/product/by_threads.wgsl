// A tile of the product for prefill, in which each thread has a panel of tokens.

fn strip_number() -> u32 {
    return 8u * group.y + thread % 32u / 4u;
}

fn own_quad() -> u32 {
    return thread % 4u;
}

fn own_token(index: u32) -> u32 {
    return 32u * group.x + thread / 32u * 8u + index;
}

fn sum_own_slice(first_tile: u32, first_span: u32) {
    start_slice(first_tile, own_quad(), first_span);
    sum_slice(first_tile, own_quad(), own_token(0u), first_span);
}
