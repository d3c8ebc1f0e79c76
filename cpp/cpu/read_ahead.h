// While one thread runs a chain's small steps, the others would wait. They fetch the next weights
// instead, so that memory is never idle. Callers that overlap only lose each other's hints.

#pragma once

namespace bfc {
struct ReadAhead;
}

namespace bfc::cpu {

// Replaces what is left of the last hint.
void FetchWhenIdle(const ReadAhead&);

// Prefetches for a fraction of a microsecond. Returns false if nothing was left to fetch.
bool FetchSome();

}  // namespace bfc::cpu
