// What CUDA provides without a header, for the host compiler. It follows device.h.

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __restrict__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
#define __cluster_dims__(...)

#define threadIdx (__sim::thread_index())
#define blockIdx (__sim::block_index())
#define blockDim (__sim::block_shape())
#define gridDim (__sim::grid_shape())

namespace __sim {

// Checks that `bytes` fit in the local array that `pointer` is in, where the compiler knows it.
template <class T>
__forceinline__ T* sized(T* pointer, int bytes, int line) {
#if __has_builtin(__builtin_dynamic_object_size)
  const __SIZE_TYPE__ room = __builtin_dynamic_object_size(pointer, 0);
#else
  const __SIZE_TYPE__ room = __builtin_object_size(pointer, 0);
#endif
  if (room < (__SIZE_TYPE__)bytes) local_overrun(bytes, room, line);
  return pointer;
}

// Calls a kernel with the values that `arguments` points to. `I` counts up to its parameters.
template <int... I, class... Parameters>
__forceinline__ void call(void (*kernel)(Parameters...), void** arguments) {
  if constexpr (sizeof...(I) < sizeof...(Parameters))
    call<I..., sizeof...(I)>(kernel, arguments);
  else
    kernel(*(Parameters*)arguments[I]...);
}

}  // namespace __sim
