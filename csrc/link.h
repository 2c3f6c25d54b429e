// How two devices of a mesh talk, as forerun.plan.mesh_ops.Link describes it; and the way within one process.
#pragma once

#include <memory>
#include <span>
#include <stdexcept>
#include <utility>

namespace forerun {

struct LinkError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Link {
 public:
  virtual ~Link() = default;
  virtual int exchange(int flag) = 0;
  virtual void share(std::span<float> data, bool sending) = 0;
  virtual void send(std::span<float> data) = 0;
  virtual void receive(std::span<float> data) = 0;
};

// One end of two queues in memory. A wait spins at first, and throws after `timeout` seconds.
class LocalLink : public Link {
 public:
  static std::pair<std::shared_ptr<LocalLink>, std::shared_ptr<LocalLink>> pair(double timeout);

  int exchange(int flag) override;
  void share(std::span<float> data, bool sending) override { sending ? send(data) : receive(data); }
  void send(std::span<float> data) override;
  void receive(std::span<float> data) override;
  // From now on, every wait at either end throws. Any thread may call it.
  void close();

 private:
  struct Queue;

  std::shared_ptr<Queue> in_, out_;
  double timeout_ = 0;
};

}  // namespace forerun
