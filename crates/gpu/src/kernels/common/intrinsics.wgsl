// What CUDA has instructions for. Its prelude replaces each of these.

fn add_byte_products(a: u32, b: u32, total: i32) -> i32 {
    return total + dot4I8Packed(a, b);
}

// A kernel may start while the one before is running, and must call this before it touches anything but weights.
// A kernel that never calls it waits at its start.
fn await_inputs() {}
