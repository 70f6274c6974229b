// A perspective camera that orbits the scene. As in the API, `heading` is in degrees from +x towards +y, and z is up.

const RADIANS_PER_DEGREE = Math.PI / 180;
const DEFAULT_PITCH = 42;
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

export class OrbitCamera {
  heading = 90;
  pitch = DEFAULT_PITCH; // degrees below the horizontal
  zoom = 1;
  target = [0, 0, 0];
  sceneCenter = [0, 0, 0];
  boundingRadius = 5; // metres around `sceneCenter` that are visible at zoom 1

  fitToPoints(points) {
    this.sceneCenter = [0, 1, 2].map((axis) => {
      const coordinates = points.map((point) => point[axis]);
      return (Math.min(...coordinates) + Math.max(...coordinates)) / 2;
    });
    const distances = points.map((point) => Math.hypot(...point.map((value, axis) => value - this.sceneCenter[axis])));
    this.boundingRadius = Math.max(0.5, ...distances);
    this.resetView();
  }

  // Keeps the heading, because the answer depends on it.
  resetView() {
    [this.target, this.pitch, this.zoom] = [this.sceneCenter, DEFAULT_PITCH, 1];
  }

  // Moves the image by (dx, dy) pixels. `target` stays within the scene's bounding sphere.
  pan(dx, dy, width, height) {
    const { rightAxis, upAxis, pixelsPerMetre } = this.createProjection(width, height);
    const offset = this.target.map(
      (value, axis) => value - this.sceneCenter[axis] + (dy * upAxis[axis] - dx * rightAxis[axis]) / pixelsPerMetre,
    );
    const scale = Math.min(1, this.boundingRadius / Math.hypot(...offset));
    this.target = offset.map((value, axis) => this.sceneCenter[axis] + scale * value);
  }

  // Zooms by `factor`, about the pixel (x, y).
  zoomAt(factor, x, y, width, height) {
    const previousZoom = this.zoom;
    this.zoom = clamp(this.zoom * factor, 0.4, 40);
    const growth = this.zoom / previousZoom - 1;
    this.pan(growth * (width / 2 - x), growth * (height / 2 - y), width, height);
  }

  orbit(headingDelta, pitchDelta) {
    this.heading = (((this.heading + headingDelta) % 360) + 360) % 360;
    this.pitch = clamp(this.pitch + pitchDelta, 5, 89);
  }

  // Returns the projection for a viewport of `width` x `height` pixels.
  // Zoom changes the focal length, so the camera never enters the scene.
  createProjection(width, height) {
    const [heading, pitch] = [this.heading * RADIANS_PER_DEGREE, this.pitch * RADIANS_PER_DEGREE];
    const [cosHeading, sinHeading] = [Math.cos(heading), Math.sin(heading)];
    const [cosPitch, sinPitch] = [Math.cos(pitch), Math.sin(pitch)];
    const [targetX, targetY, targetZ] = this.target;
    const distance = 3 * this.boundingRadius;
    const focalLength = 1.38 * this.zoom * Math.min(width, 1.2 * height);
    return {
      rightAxis: [sinHeading, -cosHeading, 0],
      upAxis: [cosHeading * sinPitch, sinHeading * sinPitch, cosPitch],
      pixelsPerMetre: focalLength / distance, // at the depth of `target`
      // Returns [x, y, depth], in pixels and metres.
      projectPoint(x, y, z) {
        const [dx, dy, dz] = [x - targetX, y - targetY, z - targetZ];
        const forward = dx * cosHeading + dy * sinHeading;
        const depth = distance + forward * cosPitch - dz * sinPitch;
        const [right, up] = [dx * sinHeading - dy * cosHeading, forward * sinPitch + dz * cosPitch];
        return [width / 2 + (focalLength * right) / depth, height / 2 - (focalLength * up) / depth, depth];
      },
      // Returns the point of the plane z = 0 at pixel (x, y), or undefined above the horizon.
      unprojectToFloor(x, y) {
        const [right, up, dz] = [(x - width / 2) / focalLength, (height / 2 - y) / focalLength, -targetZ];
        const forward = (up * (distance - dz * sinPitch) - dz * cosPitch) / (sinPitch - up * cosPitch);
        const depth = distance + forward * cosPitch - dz * sinPitch;
        if (!(depth > 0)) return;
        return [
          targetX + forward * cosHeading + right * depth * sinHeading,
          targetY + forward * sinHeading - right * depth * cosHeading,
          0,
        ];
      },
    };
  }
}
