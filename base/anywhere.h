/* anywhere.h - for inline code that both the C compiler and nvcc read. */
#ifndef KVP_BASE_ANYWHERE_H
#define KVP_BASE_ANYWHERE_H

#define KVP_PRAGMA(text) _Pragma(#text)

#ifdef __CUDACC__
#define KVP_ANYWHERE static inline __host__ __device__
#define KVP_CPU_UNROLL(count)
#else
#define KVP_ANYWHERE static inline
#define KVP_CPU_UNROLL(count) KVP_PRAGMA(GCC unroll count)
#endif

#endif
