#include "faults.h"

#include <dlfcn.h>
#include <poll.h>
#include <signal.h>

#include <cerrno>
#include <cstdio>
#include <utility>

namespace tensoryard {
namespace {

Page (*classify_page)(const char*);
struct sigaction previous;

// A waiting thread must let go of Python's lock, or the one that resumes could never run.
int (*holds_gil)();
void* (*release_gil)();
void (*take_gil)(void*);

template <typename Function>
void find(Function& function, const char* name) {
  function = reinterpret_cast<Function>(dlsym(RTLD_DEFAULT, name));
}

// Returns whether the access is worth trying again.
bool wait_for(const char* address) {
  void* python = holds_gil && holds_gil() ? release_gil() : nullptr;
  Page page = Page::kPaused;
  for (int waits = 1; (page = classify_page(address)) == Page::kPaused; ++waits) {
    poll(nullptr, 0, 10);
    if (waits == 500) std::fputs("tensoryard: A thread waits to use paused memory.\n", stderr);
  }
  if (python) take_gil(python);
  return page == Page::kActive;
}

void on_fault(int number, siginfo_t* info, void*) {
  int saved = errno;
  if (info->si_code != SEGV_ACCERR || !wait_for(static_cast<char*>(info->si_addr))) {
    // The fault repeats under the previous handler. Should that lead back here, it is fatal.
    struct sigaction next = std::exchange(previous, {});
    sigaction(number, &next, nullptr);
    if (info->si_code <= 0) raise(number);  // One that was sent does not repeat.
  }
  errno = saved;
}

}  // namespace

void wait_on_faults(Page (*classify)(const char*)) {
  struct sigaction action{};
  sigaction(SIGSEGV, nullptr, &action);
  if (action.sa_sigaction == on_fault) return;
  classify_page = classify;
  find(holds_gil, "PyGILState_Check");
  find(release_gil, "PyEval_SaveThread");
  find(take_gil, "PyEval_RestoreThread");
  action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &action, &previous);
}

}  // namespace tensoryard
