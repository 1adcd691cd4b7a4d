// What a simulated kernel may ask of the engine. The helpers' simulated bodies call these.
// It includes nothing, so that no system macro can collide with a user's name.
// `line` is the caller's line in the emitted source.
//
// A new instruction needs nothing here if it is per-thread, since plain C++ has its accesses
// checked, or warp-level, with `warp_gather`. Exported modules hold simulated bodies, so a
// function that is declared here keeps its name and its parameters.

#pragma GCC visibility push(default)
namespace __sim {

struct Index { unsigned x, y, z; };

// Constant for as long as a thread runs the kernel.
__attribute__((const)) Index thread_index();
__attribute__((const)) Index block_index();
__attribute__((const)) Index block_shape();
__attribute__((const)) Index grid_shape();

void* shared_buffer(int offset, int bytes, int line);
unsigned shared_address(const void* pointer, int line);
void copy(void* dst, const void* src, int bytes, int line);
void atomic(void* pointer, int bytes, int line);  // checks the update that the caller then makes
[[noreturn]] void local_overrun(int bytes, int room, int line);

void sync_threads(int line);
bool sync_threads_or(bool holds, int line);
void sync_warp(int line);
void named_barrier(int id, int threads, int line);
void named_barrier_arrive(int id, int threads, int line);
void cluster_sync(int line);
void cluster_meet(int line);
void shuffle_xor(void* out, const void* in, int bytes, int lane_mask, int line);
void warp_uniform(int* value, int line);
// Waits for the warp at the instruction `name`, then copies every lane's `mine` into the array
// `all`. It returns the number of lanes, and orders no memory.
int warp_gather(const char* name, void* all, const void* mine, int bytes, int line);
bool elect_one(int line);
void set_max_registers_down(int count, int line);
void set_max_registers_up(int count, int line);
void grid_dependency_wait();

void cp_async(void* dst, const void* src, int bytes, bool valid, int line);
void cp_async_commit();
void cp_async_wait(int pending);

void ldmatrix(void* registers, const void* row, int count, bool transposed, int line);
void stmatrix(const void* registers, void* row, int count, bool transposed, int line);

// Named as looptir's dtypes are. As an input, float32 means tf32.
enum Type { float16, bfloat16, float32, int8, uint8, int32, float8_e4m3fn, float8_e5m2 };
struct MmaTypes { Type a, b, out; };

// A lane holds `b_words` words of B, 1 or 2, and twice as many of A.
void mma(MmaTypes types, int b_words, void* acc, const void* a, const void* b, int line);

void mbarrier_init(void* bar, int count, int line);
void mbarrier_init_fence();
void mbarrier_arrive(void* bar, int expected_bytes, int line);
void mbarrier_arrive_remote(void* bar, int rank, bool releases, int line);
void mbarrier_wait(void* bar, int parity, bool acquires, int line);
void proxy_fence();
void global_proxy_fence();

struct Box { const void* map; int rank; int corner[5]; bool im2col = false; int offsets[3] = {}; };
constexpr int own_block = -1;  // in place of a multicast mask

void tma_load(void* dst, Box box, void* bar, int mask, int line);
void tma_store(Box box, const void* src, int line);
void bulk_store(void* dst, const void* src, int bytes, int line);  // in the same commit group
void tma_store_commit();
void tma_store_wait_read(int pending);
void tma_store_wait(int pending);

enum Storage { k_major, mn_major, in_registers };
// The descriptor decides what is read. `start` says which buffer that must lie in.
struct Operand { const void* start; unsigned long long descriptor; Storage storage; };

void wgmma(MmaTypes types, int n, void* acc, Operand a, Operand b, bool accumulate, int line);
void wgmma_fence(int line);
void wgmma_commit(int line);
void wgmma_wait(int pending, int line);

}  // namespace __sim
#pragma GCC visibility pop
