cmake_minimum_required(VERSION 3.19)

# For Windows the compiler is the Clang in the `ziglang` package, which brings its own headers and libraries.
if((CMAKE_HOST_WIN32 OR CMAKE_SYSTEM_NAME STREQUAL "Windows") AND NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
  execute_process(COMMAND "${Python_EXECUTABLE}" -X utf8 -c "import ziglang; print(ziglang.__path__[0])"
    OUTPUT_VARIABLE ziglang OUTPUT_STRIP_TRAILING_WHITESPACE ENCODING UTF8 COMMAND_ERROR_IS_FATAL ANY)
  find_program(FORERUN_ZIG zig PATHS "${ziglang}" NO_DEFAULT_PATH REQUIRED)
  # Zig compiles its C++ library anew for each mode, so CMake's probes get that of the build.
  set(CMAKE_CXX_COMPILER "${FORERUN_ZIG}" c++ --target=x86_64-windows-gnu -O3 -g0 -fno-sanitize=undefined)
  set(CMAKE_TRY_COMPILE_CONFIGURATION Release)
  set(CMAKE_AR "${FORERUN_ZIG}" CACHE FILEPATH "")
endif()

project(forerun LANGUAGES CXX)

option(FORERUN_MODULE "Build the Python module" ON)
option(FORERUN_DIGEST "Build the test program that prints each instruction set's bits" OFF)
option(FORERUN_SIMDE "Emulate the VNNI instruction sets on AVX2, for tests" OFF)
option(FORERUN_EVERY_ISA "Fail if the compiler cannot build an instruction set; pip turns this on" OFF)
set(FORERUN_REUSE "" CACHE PATH "An ordinary build whose AVX2 and portable kernels are linked in, for tests")
set(FORERUN_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "forerun needs GCC 11 or later, or Clang; set CXX to one of those")
endif()

if(WIN32)
  if(MSVC OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    message(FATAL_ERROR "On Windows forerun needs Clang with GCC's flags: Visual C++ lacks the kernels' vector "
      "types, and GCC misaligns them on the stack. Unset CXX and CMAKE_GENERATOR, and pip uses one that it fetches")
  endif()
  add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN MS_WIN64=) # Python 3.10 sets the last only for Visual C++
endif()
if(FORERUN_ZIG)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
  set(CMAKE_CXX_ARCHIVE_CREATE "<CMAKE_AR> ar qcs <TARGET> <OBJECTS>")
  set(CMAKE_CXX_ARCHIVE_FINISH "")
endif()

# Paths are cached relative to the source, so a build of the sdist or of another clone finds these objects.
find_program(CCACHE ccache)
if(CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" ${CCACHE})
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)
include(CheckCXXCompilerFlag)
include(CheckCXXSourceRuns)

# Every machine must round alike: the only fused multiply-adds are the ones spelled out.
add_compile_options(-fno-fast-math -fno-math-errno -ffp-contract=off)
if(FORERUN_SANITIZE)
  add_compile_options(-fsanitize=${FORERUN_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${FORERUN_SANITIZE})
  set(optimize -O1)
else()
  set(optimize -O3)
endif()
set(own_options ${optimize} -Wall -Wextra -Wno-psabi)

# A build for tests optimises only its arithmetic, which is where a compiler could change a bit.
if(FORERUN_SIMDE OR FORERUN_SANITIZE OR FORERUN_DIGEST)
  set(hurry -O0)
  set(module_options NOMINSIZE)
  set_source_files_properties(csrc/draw.cpp csrc/exact.cpp csrc/ranking.cpp PROPERTIES COMPILE_OPTIONS ${optimize})
endif()

add_library(core STATIC
  csrc/arena.cpp csrc/attention.cpp csrc/cache.cpp csrc/coded.cpp csrc/draw.cpp csrc/exact.cpp csrc/experts.cpp
  csrc/isa.cpp csrc/link.cpp csrc/matmuls.cpp csrc/mesh.cpp csrc/numa.cpp csrc/pool.cpp csrc/probe.cpp csrc/program.cpp
  csrc/program_rows.cpp csrc/ranking.cpp csrc/recurrence.cpp csrc/scan.cpp csrc/sparse.cpp csrc/states.cpp
  csrc/step.cpp csrc/suffixes.cpp csrc/weights.cpp)
target_include_directories(core PUBLIC csrc)
target_compile_options(core PRIVATE ${own_options} ${hurry})
target_link_libraries(core PUBLIC Threads::Threads)

# Builds the kernels for one instruction set, if the compiler knows its flags.
function(add_isa name)
  if(FORERUN_SANITIZE STREQUAL "thread" AND NOT name STREQUAL "portable")
    return() # every set shares out its work alike
  endif()
  string(TOUPPER ${name} upper)
  string(REPLACE ";" " " flags "${ARGN}")
  check_cxx_compiler_flag("${flags}" compiles_${name})
  if(NOT compiles_${name} AND FORERUN_EVERY_ISA)
    message(FATAL_ERROR "This compiler cannot build the ${name} kernels. Set CXX to a newer one, "
      "or set FORERUN_EVERY_ISA=OFF to build without them")
  elseif(NOT compiles_${name})
    message(WARNING "This compiler cannot build the ${name} kernels; a slower set will run in their place")
    return()
  endif()
  if(FORERUN_SANITIZE AND name MATCHES "vnni|512" AND NOT FORERUN_SIMDE)
    check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"${name}\"); }" runs_${name})
    if(NOT runs_${name})
      return() # a sanitizer finds nothing in code that this CPU cannot run
    endif()
  endif()
  target_compile_definitions(core PRIVATE FORERUN_HAS_${upper})
  set(tables csrc/tables/cache.cpp csrc/tables/matmul.cpp csrc/tables/rows.cpp)
  if(name STREQUAL "i8mm")
    set(tables csrc/tables/paired.cpp) # the rest is neon's
  endif()
  if(FORERUN_REUSE AND name MATCHES "^(avx2|portable)$")
    list(TRANSFORM tables REPLACE ".+" "${FORERUN_REUSE}/CMakeFiles/${name}.dir/\\0.o")
    target_sources(core PRIVATE ${tables})
    return()
  endif()
  add_library(${name} OBJECT ${tables})
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE FORERUN_ISA=${name} FORERUN_${upper})
  target_compile_options(${name} PRIVATE ${own_options} -Wno-unused-function ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  add_isa(avx2 ${avx2})
  if(FORERUN_SIMDE)
    add_isa(avxvnni ${avx2})
    add_isa(avx512vnni ${avx2})
    foreach(target core avxvnni avx512vnni)
      target_compile_definitions(${target} PRIVATE FORERUN_SIMDE)
    endforeach()
  else()
    add_isa(avxvnni ${avx2} -mavxvnni)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
    add_isa(avx512bw ${avx512})
    add_isa(avx512vnni ${avx512} -mavx512vnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  # GCC's first scheduling pass hoists a tile's loads, and then spills them.
  list(APPEND own_options $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_isa(neon -march=armv8.2-a+dotprod)
  add_isa(i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

if(FORERUN_MODULE)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  # Under the stable ABI, nanobind 3.1 uses stderr without its header, which libc++ does not bring along.
  add_compile_options($<$<CXX_COMPILER_ID:Clang,AppleClang>:-includestdio.h>)
  nanobind_add_module(_native STABLE_ABI ${module_options} csrc/bind_mesh.cpp csrc/bind_program.cpp csrc/module.cpp)
  target_compile_options(_native PRIVATE ${hurry})
  if(TARGET nanobind-static)
    target_compile_options(nanobind-static PRIVATE ${hurry})
  endif()
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION forerun)
endif()

if(FORERUN_DIGEST)
  add_executable(digest tests/native/digest.cpp)
  target_link_libraries(digest PRIVATE core)
  if(FORERUN_SANITIZE STREQUAL "thread")
    add_executable(threads tests/native/threads.cpp)
    target_link_libraries(threads PRIVATE core)
  endif()
endif()
