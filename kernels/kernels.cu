// The GPU kernels, for AMD and NVIDIA alike. hiprtc compiles this file for the AMD device at hand;
// scripts/ptx turns it into kernels.ptx for NVIDIA. It includes no header, so neither needs a toolkit.
//
// Every wait has its own time limit, so that no kernel can leave a GPU stuck.

typedef unsigned int u32;
typedef unsigned long long u64;

#define KERNEL extern "C" __attribute__((global)) void
#define INLINE static inline __attribute__((device, always_inline))

#ifdef __CUDA_ARCH__
INLINE u32 thread_index() { return __nvvm_read_ptx_sreg_tid_x(); }
INLINE u32 block_index() { return __nvvm_read_ptx_sreg_ctaid_x(); }
INLINE u32 block_size() { return __nvvm_read_ptx_sreg_ntid_x(); }
INLINE u32 block_count() { return __nvvm_read_ptx_sreg_nctaid_x(); }
INLINE void fence() { __nvvm_membar_sys(); }
INLINE u32 atomic_add(u32 *word, u32 value) { return __nvvm_atom_add_gen_i((int *)word, value); }
INLINE u64 nanoseconds() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
#else
INLINE u32 thread_index() { return threadIdx.x; }
INLINE u32 block_index() { return blockIdx.x; }
INLINE u32 block_size() { return blockDim.x; }
INLINE u32 block_count() { return gridDim.x; }
INLINE void fence() { __threadfence_system(); }
INLINE u32 atomic_add(u32 *word, u32 value) { return atomicAdd(word, value); }
// The constant-rate counter is taken to tick at 100 MHz. Where it is slower, waits are longer.
INLINE u64 nanoseconds() {
#if !defined(__HIP_DEVICE_COMPILE__)
    return 0;
#elif __has_builtin(__builtin_amdgcn_s_memrealtime) && !defined(__GFX11__) && !defined(__GFX12__)
    return __builtin_amdgcn_s_memrealtime() * 10;
#else
    const u32 get_realtime = 0x83;
    return __builtin_amdgcn_s_sendmsg_rtnl(get_realtime) * 10;
#endif
}
#endif

INLINE u64 first_element() { return (u64)block_index() * block_size() + thread_index(); }
INLINE u64 grid_size() { return (u64)block_count() * block_size(); }

// Whether `word` came to hold `value` in time.
INLINE bool await(const volatile u32 *word, u32 value, u64 limit) {
    for (u64 start = nanoseconds(); *word != value;)
        if (nanoseconds() - start > limit) return false;
    return true;
}

// storm

KERNEL tick(u32 *launches) { atomic_add(&launches[0], 1); }

KERNEL tock(u32 *launches) { atomic_add(&launches[1], 1); }

KERNEL square(u32 *launches, const u32 *in, u32 *out, u64 count) {
    if (first_element() == 0) atomic_add(&launches[2], 1);
    for (u64 i = first_element(); i < count; i += grid_size()) out[i] = in[i] * in[i];
}

// multistream

// counters[0] is the number of kernels running, counters[1] the number that found another.
// One thread counts for the block, or its own two waves would look like an overlap.
KERNEL overlap(u32 *counters, float *sums, u64 dwell) {
    if (thread_index() == 0 && atomic_add(&counters[0], 1) > 0) atomic_add(&counters[1], 1);
    if (thread_index() < 16) sums[thread_index()] += thread_index() + 1;
    if (thread_index() == 0) {
        // Without a dwell, each kernel ends before the next can be launched.
        for (u64 start = nanoseconds(); nanoseconds() - start < dwell;) {}
        atomic_add(&counters[0], ~0u);
        fence();
    }
}

// handshake

// words[0] is the flag. words[1] becomes 1 if the flag was cleared in time, and 2 if not.
KERNEL await_flag(volatile u32 *words, u64 limit) {
    words[1] = await(&words[0], 0, limit) ? 1 : 2;
    fence();
}

KERNEL clear_flag(volatile u32 *words) {
    words[0] = 0;
    fence();
}

// cooperative

KERNEL count_up(u32 *values, u64 count) {
    for (u64 i = first_element(); i < count; i += grid_size()) values[i] = i;
}

typedef u32 quad __attribute__((ext_vector_type(4)));

struct Total {
    u64 sum;
    u32 blocks_arrived, timed_out;
};

extern __attribute__((shared)) u64 scratch[];

INLINE u64 add_up(quad q) { return (u64)q.x + q.y + q.z + q.w; }

// The block size is a power of two.
INLINE u64 block_sum(u64 own) {
    __syncthreads();
    scratch[thread_index()] = own;
    for (u32 half = block_size() / 2; half > 0; half /= 2) {
        __syncthreads();
        if (thread_index() < half) scratch[thread_index()] += scratch[thread_index() + half];
    }
    __syncthreads();
    return scratch[0];
}

KERNEL grid_sum(const u32 *values, u64 count, volatile u64 *partial_sums, Total *total, u64 limit) {
    // Four 16-byte loads in flight for each thread are what it takes to keep the memory busy.
    const quad *quads = (const quad *)values;
    const u64 stride = grid_size(), quad_count = count / 4;
    u64 own = 0, i = first_element();
    for (; i + 3 * stride < quad_count; i += 4 * stride) {
        quad a = quads[i], b = quads[i + stride], c = quads[i + 2 * stride], d = quads[i + 3 * stride];
        own += add_up(a) + add_up(b) + add_up(c) + add_up(d);
    }
    for (; i < quad_count; i += stride) own += add_up(quads[i]);
    if (first_element() < count % 4) own += values[quad_count * 4 + first_element()];
    own = block_sum(own);

    // The grid-wide sync. It can only complete if all blocks are resident, as a cooperative launch promises.
    if (thread_index() == 0) {
        partial_sums[block_index()] = own;
        fence();
        atomic_add(&total->blocks_arrived, 1);
        if (!await(&total->blocks_arrived, block_count(), limit)) total->timed_out = 1;
        fence();
    }
    __syncthreads();

    if (block_index() != 0) return;
    own = 0;
    for (u32 block = thread_index(); block < block_count(); block += block_size()) own += partial_sums[block];
    own = block_sum(own);
    if (thread_index() == 0) total->sum = own;
}
