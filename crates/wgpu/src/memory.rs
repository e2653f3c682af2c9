//! The device's free memory, which wgpu itself does not tell.

use burn_offload_core::device::DeviceMemory;
use burn_offload_core::storage::HostMemory;

use super::wgpu;

pub(super) fn of(device: &wgpu::Device, is_unified: bool) -> Option<DeviceMemory> {
    let heap = largest_heap(device);
    if !is_unified {
        return heap;
    }
    let HostMemory { total, available, .. } = HostMemory::now();
    let heap = heap.unwrap_or(DeviceMemory { free: available, total });
    Some(DeviceMemory { free: heap.free.min(available), total: heap.total.min(total) })
}

/// Of those on the device, if the driver has `VK_EXT_memory_budget`.
#[cfg(not(target_vendor = "apple"))]
fn largest_heap(device: &wgpu::Device) -> Option<DeviceMemory> {
    use ash::vk;

    // SAFETY: nothing is destroyed through the handle.
    let device = unsafe { device.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let instance = device.shared_instance();
    (instance.instance_api_version() >= vk::API_VERSION_1_1
        && device.enabled_device_extensions().contains(&ash::ext::memory_budget::NAME))
    .then_some(())?;
    let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
    // SAFETY: the card is this instance's, which has the function and the extension, as just checked.
    unsafe {
        let card = device.raw_physical_device();
        instance.raw_instance().get_physical_device_memory_properties2(card, &mut properties);
    }
    let properties = properties.memory_properties;
    let (index, heap) = (properties.memory_heaps_as_slice().iter().enumerate())
        .filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL))
        .max_by_key(|(_, heap)| heap.size)?;
    let free = budgets.heap_budget[index].saturating_sub(budgets.heap_usage[index]);
    Some(DeviceMemory { free: free.min(heap.size), total: heap.size })
}

#[cfg(target_vendor = "apple")]
fn largest_heap(_: &wgpu::Device) -> Option<DeviceMemory> {
    None
}
