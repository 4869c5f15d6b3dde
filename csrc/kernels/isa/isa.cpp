// Compiled once for each instruction set, with -DPDSPEC_ISA=name and -DPDSPEC_name.
#include "attention.h"
#include "integer_linear.h"
#include "linear.h"
#include "recurrent_state.h"
#include "routing.h"
#include "rowwise.h"
#include "sampler.h"
#include "search.h"

#define PDSPEC_QUOTE(name) #name
#define PDSPEC_NAME(name) PDSPEC_QUOTE(name)

namespace pdspec::isa {
extern const Isa PDSPEC_ISA;
const Isa PDSPEC_ISA{PDSPEC_NAME(PDSPEC_ISA),
                     kLanes,
                     pair_up,
                     linear,
                     kTwinTokens,
                     twin_linear,
                     kIntegerRows,
                     block_size,
                     round_activations,
                     integer_linear,
                     search_scales,
                     norm,
                     rope,
                     rotate,
                     store_latent,
                     route,
                     sigmoid,
                     add_scaled,
                     attend,
                     merge,
                     normalize,
                     sample,
                     delta_net,
                     commit_state,
                     sigmoid_gate};
}  // namespace pdspec::isa
