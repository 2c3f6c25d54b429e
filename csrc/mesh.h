// Attention speculation: the instructions of forerun.plan.mesh_ops, and one device's role while they run.
#pragma once

#include "link.h"
#include "program.h"

namespace forerun {

class MeshOps {
 public:
  // The program must outlive this. Appends the instruction with which each step takes up its first role.
  explicit MeshOps(Program& program);

  // A guard is no instruction, but marks those that follow.
  void guard(bool sender_only, bool unskipped_only);
  void choose(int out, int guess, int exact, int hits, double tolerance, int layer);
  void handshake();
  void share(const std::vector<int>& buffers);
  void send(int x);

  void connect(std::shared_ptr<Link> link, int rank);
  // In these layers the receiver waits, and the sender runs on whatever it chose. Both must be told alike.
  void rest_in(const std::vector<int>& layers);
  // Whether it held the main path at the end of the last step.
  bool is_sender() const;

 private:
  struct Device;  // which the instructions share

  Program& program_;
  const std::shared_ptr<Device> device_;
};

}  // namespace forerun
