// What CUDA gives a kernel, and what the prelude has only as PTX.

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct Index { unsigned x, y, z; };
extern Index threadIdx, blockIdx;
void __syncthreads();

extern "C" float fabsf(float), rintf(float), expf(float), logf(float), sqrtf(float);
extern "C" float fminf(float, float), fmaxf(float, float), fmaf(float, float, float);

inline int dp4a(int a, int b, int total) {
    for (int shift = 0; shift < 32; shift += 8) total += (signed char)(a >> shift) * (signed char)(b >> shift);
    return total;
}

inline unsigned add_indices(int a, int b) {
    int sum;
    if (__builtin_add_overflow(a, b, &sum)) __builtin_trap();
    return sum;
}

// Threads take turns only at barriers.
inline unsigned atomicAdd(unsigned* place, unsigned addend) { return (*place += addend) - addend; }

inline void prefetch(const void* address) { *(const volatile char*)address; }
inline void await_inputs() {}
inline void let_next_start() {}

union Halves { unsigned word; _Float16 v[2]; };
#define unpack_halves(word) (Vector<f32, 2>{{(f32)Halves{word}.v[0], (f32)Halves{word}.v[1]}})
#define pack_halves(two) (Halves{.v = {(_Float16)two.v[0], (_Float16)two.v[1]}}.word)
#define load_once(address) (*(address))
