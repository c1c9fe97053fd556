cmake_minimum_required(VERSION 3.20)
project(tensoryard LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion)
# Only for developers: a newer compiler's warning must not stop a user's install.
if(SKBUILD_STATE STREQUAL "editable")
  add_compile_options(-Werror)
endif()

find_package(Threads REQUIRED)
# cuda.h is all that is needed of CUDA: from NVIDIA's wheel, or else from a toolkit.
find_path(
  CUDA_H_DIR cuda.h REQUIRED
  PATHS /usr/local/cuda ENV CUDA_HOME
  PATH_SUFFIXES nvidia/cuda_runtime/include nvidia/cu13/include include)

add_library(
  tensoryard_core OBJECT
  src/abi.cpp src/backup.cpp src/checksum.cpp src/cuda_checksum.cpp src/cuda_device.cpp
  src/cuda_driver.cpp src/faults.cpp src/heap.cpp src/host_device.cpp src/pinned_pool.cpp src/transfer.cpp)
target_include_directories(tensoryard_core PUBLIC include)
target_include_directories(tensoryard_core SYSTEM PRIVATE ${CUDA_H_DIR})
target_link_libraries(tensoryard_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(tensoryard SHARED)
target_link_libraries(tensoryard PUBLIC tensoryard_core)

add_library(tensoryard_preload SHARED src/preload.cpp)
target_link_libraries(tensoryard_preload PRIVATE tensoryard)
set_target_properties(tensoryard_preload PROPERTIES INSTALL_RPATH "$ORIGIN")

# A preloaded library would otherwise force this machine's libstdc++ on a program that
# ships a newer one.
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ HAS_STATIC_LIBSTDCXX)
foreach(library tensoryard tensoryard_preload)
  if(HAS_STATIC_LIBSTDCXX)
    target_link_options(${library} PRIVATE -static-libstdc++)
  endif()
  target_link_options(${library} PRIVATE
    LINKER:--as-needed LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endforeach()

install(TARGETS tensoryard tensoryard_preload LIBRARY DESTINATION tensoryard/memory)
