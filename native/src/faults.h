// Makes a thread that touches paused host memory wait for the resume, where it would crash.
//
// The Python library stops torch before it gets this far. This catches the rest: NumPy, raw
// pointers, and operations that were under way when the pause came.

#pragma once

namespace tensoryard {

enum class Page { kForeign, kPaused, kActive };

// Handles SIGSEGV. `classify` runs in the handler, and foreign faults go to the previous one.
void wait_on_faults(Page (*classify)(const char* address));

}  // namespace tensoryard
