// Asks Linux for huge pages, which XLA never does. This changes no value, and may do nothing: on
// other systems, where huge pages are turned off, or when none is free.

#pragma once

#include <cstdint>

namespace bfc::cpu {

// They are used unless this turns them off.
void UseHugePages(bool use);

// A large result is usually fresh memory, and faulting it in 4 KB at a time takes longer than
// computing it.
void PrepareOutput(void* data, int64_t bytes);

// Streams of weights stall at every small page. So weights that calls keep finding at one address
// are moved to huge pages, at the same address, by their 256th read.
void NoteWeights(const void* data, int64_t bytes);

}  // namespace bfc::cpu
