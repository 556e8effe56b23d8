// Preloaded into server-everything, which has no setting for its address and would listen on every interface.

const { Server } = require("node:net");

const { listen } = Server.prototype;
Server.prototype.listen = function (port, onListening) {
  return listen.call(this, Number(port), "127.0.0.1", onListening);
};
