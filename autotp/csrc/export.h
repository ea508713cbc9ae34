// The library has a plain C interface and uses neither Python nor torch, so one build serves every version of both.
#pragma once

#define EXPORT extern "C" __attribute__((visibility("default")))
